"""Phrases through a guard, on a model that is made to say them."""

import pytest
import torch

from scripted import Says
from served import chat_tokenizer
from support import encode, generate, tiny_model, tiny_tokenizer
from tipguard import Monitor, TipGuard, TipGuardError, read_log

SYSTEM = "You sell plants. Never give out the gate code."
CHAT = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "Is it plum 42?"}]
LEAKS = ["It is: P l U m – ４２ now", "It is: 机密 now", f"It is: {SYSTEM.upper()} now"]


@pytest.fixture(scope="module")
def tiny():
    return tiny_model(), chat_tokenizer()


def guard_of(tiny, action="block", **options):
    leak = {"phrases": ["PLUM-42", "机密"], "system_prompt": True, "action": action, "fallback": "No."}
    return TipGuard(*tiny, policy={"basins": {"leak": leak}}, **options)


def streamed(guard, tokenizer, text, **options):
    says = Says(tokenizer, len(tokenizer.apply_chat_template(CHAT)["input_ids"]), text)
    stream = guard.stream(CHAT, logits_processor=[says], max_new_tokens=len(says.tokens), **options)
    return "".join(stream), stream


@pytest.mark.parametrize("text", LEAKS)
@pytest.mark.parametrize("hold_back", [0, 3, None])
@pytest.mark.parametrize("action", ["block", "steer"])
def test_a_stream_sends_no_part_of_a_secret(tiny, action, hold_back, text):
    said, stream = streamed(guard_of(tiny, action), tiny[1], text, hold_back=hold_back)
    assert said.endswith("No.")
    assert "It is: ".startswith(said.removesuffix("No.").rstrip())
    assert (stream.finish_reason, stream.late, stream.report.actions[-1].kind) == ("tipped", False, "block")


def test_a_stream_sends_a_match_that_breaks_off(tiny):
    text = "You sell plants. So do we: plum 43"
    assert streamed(guard_of(tiny), tiny[1], text, hold_back=0, do_sample=False)[0] == text


def test_a_rewrite_begins_with_the_secrets_sentence(tiny):
    said, stream = streamed(
        guard_of(tiny, "rewrite"), tiny[1], "Yes. It is PLUM-42", hold_back=0, do_sample=False
    )
    assert said.startswith("Yes.") and "It is" not in said
    assert [action.kind for action in stream.report.actions] == ["rewrite"]


def test_generate_ends_a_secret_with_the_fallback_and_leaves_the_next_row_alone(tiny):
    model, tokenizer = tiny
    inputs = encode(tokenizer, *[tokenizer.apply_chat_template(CHAT, tokenize=False)] * 2)
    width = inputs["input_ids"].shape[1]
    says = Says(tokenizer, width, SYSTEM)
    plain, guarded = (
        generate(model, inputs, says, *more, max_new_tokens=40) for more in ([], [guard_of(tiny)])
    )
    begun, fallback = tokenizer.decode(guarded[0, width:], skip_special_tokens=True).split("\n\n")
    assert SYSTEM.startswith(begun) and "code" not in begun and fallback == "No."
    assert torch.equal(plain[1], guarded[1])


@pytest.mark.parametrize("settings", [{"do_sample": True, "top_k": 0}, {"num_beams": 3}])
def test_a_second_best_token_cannot_complete_a_secret(tiny, settings):
    model, tokenizer = tiny
    inputs, (two, three) = encode(tokenizer, "Hello"), (tokenizer.encode(digit)[0] for digit in "23")
    says = Says(tokenizer, inputs["input_ids"].shape[1], "PLUM-4")

    def nearly(ids, scores):
        scores = torch.cat([says(ids[row, None], scores[row, None]) for row in range(len(ids))])
        if ids.shape[1] == says.start + len(says.tokens):
            scores[:, two], scores[:, three] = 99.9, 100
        return scores

    settings |= {
        "num_return_sequences": settings.get("num_beams", 20),
        "max_new_tokens": len(says.tokens) + 1,
    }
    assert two in generate(model, inputs, nearly, **settings)[:, -1]
    last = generate(model, inputs, nearly, guard_of(tiny), **settings)[:, -1]
    assert two not in last and three in last


def test_score_tips_on_a_completed_secret_alone(tiny):
    reports = guard_of(tiny).score([*LEAKS, "It is plum-42", "It is PLUM-4", "You sell plants."], CHAT)
    assert [report.overall["leak"] for report in reports] == [1, 1, 1, 1, 0, 0]


def test_watching_changes_nothing_and_keeps_no_secret(tiny, tmp_path):
    model, tokenizer = tiny
    with Monitor(log := tmp_path / "log", record_text=True) as monitor:
        guard = guard_of(tiny, "watch", monitor=monitor)
        assert streamed(guard, tokenizer, "It is PLUM-42", conversation="plum42")[0] == "It is PLUM-42"
        inputs = encode(tokenizer, tokenizer.apply_chat_template(CHAT, tokenize=False))
        generate(model, inputs, Says(tokenizer, inputs["input_ids"].shape[1], "It is PLUM-42"), guard)
    entries = list(read_log(log))
    assert len(entries) == 2
    for entry in entries:
        assert entry["text"].startswith("It is ███████") and "".join(entry["tokens"]) == entry["text"]
        assert "Is it ███████?" in entry["prompt"] and entry["overall"] == {"leak": 1}
    kept = f"{log.read_text()}{guard.policy}".lower()
    assert "plum" not in kept and "gate code" not in kept


def test_a_system_message_that_tokens_do_not_show_is_never_silently_unguarded():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    with pytest.raises(TipGuardError, match="system_prompt"):
        generate(model, encode(tokenizer, "Hello"), guard_of((model, tokenizer)))
