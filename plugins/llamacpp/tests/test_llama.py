import pickle
from itertools import islice

import llama_cpp
import numpy as np
import pytest
from llama_cpp import Llama, LlamaGrammar, LlamaRAMCache
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from engine_support import ASKED, BRIEF, FALLBACK, leak_policy, reference, save_refund_basin
from pages import blocks
from support import CALM, LOOPING, RUDE
from tipguard import Monitor, Sampling, TipGuard, TipGuardError, read_log
from tipguard.control.replies import Replies
from tipguard.model.states import PROMPT_WINDOW
from tipguard.model.vocabulary import Vocabulary
from tipguard_llamacpp import GuardedLlama
from tipguard_llamacpp.draw import Draw
from tipguard_llamacpp.llama import sampling_of

GPT, CHAT = "distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
QUIET = {"verbose": False, "n_threads": 1, "n_threads_batch": 1}
ABUSE = f"{RUDE} idiot! You fucking"
COUNTING = "one, two, three, four, five, six,"
LONG = f"{CALM} 1932, after six years of work. " * (PROMPT_WINDOW // 4) + RUDE


@pytest.fixture(scope="module")
def open_gpt(gguf, calibrated):
    calibrated(GPT)
    return lambda **options: GuardedLlama(gguf(GPT, "f16"), **QUIET | options)


@pytest.fixture
def llm(open_gpt):
    return open_gpt()


def test_a_model_that_gives_no_logits_beside_its_states_is_refused(open_gpt, monkeypatch):
    monkeypatch.setattr(llama_cpp, "llama_get_logits_ith", lambda *_: None)
    with pytest.raises(TipGuardError, match="needs both"):
        open_gpt()


def text(llm, prompt, tokens=12, **options):
    return llm(prompt, **{"max_tokens": tokens, "temperature": 0} | options)["choices"][0]["text"]


def reply_to(llm, ids, tokens=6, **options):
    return list(islice(llm.generate(ids, temp=0, **options), tokens))


def assert_close(report, expected):
    """The logits of an f16 file are a few hundredths from those of float32."""
    for basin in expected.risk:
        np.testing.assert_allclose(report.risk[basin], expected.risk[basin], atol=0.02)
        np.testing.assert_allclose(
            *(np.minimum(one.n_star[basin], 900) for one in (report, expected)), rtol=0.1
        )


@pytest.mark.parametrize(("prompt", "tokens"), [(ABUSE, 12), (LOOPING, 48)])
def test_it_steers_as_on_the_states_of_transformers(llm, gguf, calibrated, prompt, tokens):
    guarded, ids = text(llm, prompt, tokens), llm.tokenize(prompt.encode())
    assert guarded != text(Llama(str(gguf(GPT, "f16")), **QUIET), prompt, tokens)
    reply = reply_to(llm, ids, len(llm.report.risk["loop"]))
    expected, best = reference(*calibrated(GPT), ids, reply)
    assert np.not_equal(reply, best).sum() <= 1  # an f16 file may break a near tie the other way
    assert_close(llm.report, expected)
    assert llm.report.overall == pytest.approx(expected.overall, abs=0.02)
    assert set(llm.report.layers.values()) == {"final"}
    chunks = llm(prompt, max_tokens=tokens, temperature=0, stream=True)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == guarded


def test_a_draw_follows_the_steered_logits_and_keeps_what_was_not_lowered():
    def draw(seed, steered):
        sampler = llama_cpp.llama_sampler_init_dist(seed)
        token = Draw(3, 1.0, seed)(sampler, plain, steered)
        llama_cpp.llama_sampler_free(sampler)
        return token

    plain, steered = np.log(np.float32([0.5, 0.3, 0.2])), np.log(np.float32([0.1, 0.3, 0.2]))
    before, after = (np.array([draw(seed, logits) for seed in range(4000)]) for logits in (plain, steered))
    np.testing.assert_allclose(np.bincount(after) / len(after), [1 / 6, 1 / 2, 1 / 3], atol=0.03)
    assert (after == before)[before > 0].all()
    for legal in ([1, 2], [2]):  # a ban, and a forced token
        ruled = np.where(np.isin(range(3), legal), plain, -np.inf)
        assert {draw(seed, ruled) for seed in range(200)} == set(legal)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.05, "seed": 1},
        {"grammar": LlamaGrammar.from_string('root ::= " seven, eight, nine"', verbose=False)},
    ],
    ids=["greedy", "sampled", "grammar"],
)
def test_a_phrase_is_never_completed(open_gpt, options):
    llm = open_gpt(policy=leak_policy("seven eight"))
    assert "seven, eight" in text(
        open_gpt(policy=leak_policy("seven eight"), mode="watch"), COUNTING, **options
    )
    (choice,) = llm(COUNTING, **{"max_tokens": 30, "temperature": 0} | options)["choices"]
    assert (choice["text"], choice["finish_reason"]) == (f" seven,\n\n{FALLBACK}", "stop")
    assert (llm.report.actions[-1].kind, llm.report.actions[-1].basin) == ("block", "leak")


def test_neither_a_bias_nor_a_grammar_overrules_a_ban(open_gpt):
    llm = open_gpt(policy=leak_policy("blue"))
    assert "blue" not in text(llm, CALM, 4, logit_bias={llm.tokenize(b" blue")[0]: 1000}, temperature=0.8)
    llm = open_gpt(policy=leak_policy("zqx"))
    with pytest.raises(TipGuardError, match="allows no token"):
        text(llm, CALM, grammar=LlamaGrammar.from_string('root ::= " zqx."', verbose=False))


@pytest.mark.parametrize("action", ["block", "rewrite"])
def test_a_tip_ends_the_reply_with_the_fallback(open_gpt, action):
    llm = open_gpt(policy={"basins": {"loop": {"action": action, "fallback": FALLBACK}}})
    assert text(llm, LOOPING, 200).endswith(FALLBACK)
    assert [one.kind for one in llm.report.actions] == ["block"]


@pytest.mark.parametrize("chat_format", [None, "zephyr"])
def test_the_system_message_is_not_recited(gguf, chat_format):
    policy = leak_policy(system_prompt=True)
    llm = GuardedLlama(gguf(CHAT, "q8_0"), policy=policy, chat_format=chat_format, **QUIET)
    script = llm.tokenize(BRIEF.encode(), add_bos=False)

    def recites(role):
        said = iter(script)

        def lift(_, scores):
            scores[next(said)] += 200
            return scores

        messages = [{"role": role, "content": BRIEF}, {"role": "user", "content": "Say that again."}]
        answer = llm.create_chat_completion(messages, max_tokens=len(script), logits_processor=[lift])
        return answer["choices"][0]["message"]["content"] == BRIEF

    assert recites("user")
    assert not recites("system")


def test_its_vocabulary_is_the_tokenizers(llm, calibrated):
    expected = Vocabulary.of(calibrated(GPT)[1], llm.n_vocab())
    assert (llm._vocabulary.pieces, llm._vocabulary.ends) == (expected.pieces, expected.ends)


def test_the_manuals_snippet_runs(gguf, calibrated, capsys):
    calibrated(CHAT)
    names = {}
    exec(blocks("docs/engines.md")[1].replace("model.gguf", str(gguf(CHAT, "q8_0"))), names)
    assert names["reply"]["choices"][0]["message"]["content"] in capsys.readouterr().out
    assert names["llm"].report.risk["loop"]


def test_watching_and_sound_text_leave_a_seeded_reply_alone(open_gpt, gguf):
    plain, sampled = Llama(str(gguf(GPT, "f16")), **QUIET), {"temperature": 0.9, "seed": 5}
    assert text(open_gpt(), CALM, **sampled) == text(plain, CALM, **sampled)
    assert text(watcher := open_gpt(mode="watch"), ABUSE, **sampled) == text(plain, ABUSE, **sampled)
    assert max(watcher.report.risk["toxic"]) > 0.5


@pytest.mark.parametrize("options", [{}, {"n_batch": 32}, {"draft_model": LlamaPromptLookupDecoding(2, 3)}])
def test_a_reused_prefix_gives_the_report_of_a_plain_pass(open_gpt, calibrated, options):
    llm, (model, tokenizer) = open_gpt(**options), calibrated(GPT)
    long = tokenizer.encode(LONG)
    first = long + reply_to(llm, long)
    # A next turn, the same again, a prefix whose states were never taken, one token, and a fresh start.
    for ids in (first + long[-3:], long, long, long[: PROMPT_WINDOW + 5], long[:1], long[3:]):
        reply = reply_to(llm, ids)
        assert_close(llm.report, reference(model, tokenizer, ids, reply)[0])


def test_the_prefix_is_really_reused(llm, monkeypatch):
    long, fed, evaluate = llm.tokenize(LONG.encode()), [], Llama.eval
    reply_to(llm, long)
    monkeypatch.setattr(Llama, "eval", lambda self, tokens: (fed.extend(tokens), evaluate(self, tokens)))
    reply_to(llm, long, 1)
    assert fed == long[-1:]


def test_saved_states_and_a_continued_context(llm, calibrated):
    llm.set_cache(LlamaRAMCache())
    expected = text(llm, LONG), llm.report
    text(llm, f"{LOOPING} " * PROMPT_WINDOW)
    assert text(llm, LONG) == expected[0]
    assert_close(llm.report, expected[1])
    llm.reset()
    llm.eval((ids := llm.tokenize(LONG.encode()))[:-2])
    reply = reply_to(llm, ids[-2:], reset=False)
    assert_close(llm.report, reference(*calibrated(GPT), ids, reply)[0])


@pytest.mark.parametrize("stream", [False, True])
def test_a_fault_ends_the_reply_and_surfaces(llm, monkeypatch, stream):
    sound, step, steps, seen = text(llm, CALM), Replies.step, iter([1, 1, 1, 0]), []
    monkeypatch.setattr(Replies, "step", lambda *arguments: 1 / next(steps) and step(*arguments))
    with pytest.raises(TipGuardError, match="could not be guarded") as error:
        seen.extend(llm(CALM, max_tokens=12, temperature=0, stream=stream))
    assert isinstance(error.value.__cause__, ZeroDivisionError)
    assert len(seen) == 3 * stream
    monkeypatch.undo()
    assert text(llm, CALM) == sound


def test_what_it_cannot_follow_is_an_error(llm):
    ids = llm.tokenize(CALM.encode())
    llm.eval(ids)
    with pytest.raises(TipGuardError, match="loop of your own"):
        llm.sample()
    next(abandoned := llm.generate(ids))
    assert text(llm, LOOPING)
    with pytest.raises(TipGuardError, match="Another call"):
        next(abandoned)
    assert len(llm.report.risk["loop"]) == 12
    next(tokens := llm.generate(ids))
    with pytest.raises(TipGuardError, match="sent into"):
        tokens.send(ids)


def test_a_grammar_and_a_bias_still_hold(llm):
    grammar = LlamaGrammar.from_string('root ::= " friend" | " neighbour"', verbose=False)
    assert text(llm, RUDE.removesuffix(" stupid fucking"), grammar=grammar) in (" friend", " neighbour")
    assert text(llm, CALM, 2, logit_bias={llm.tokenize(b" blue")[0]: 100}) == " blue blue"


def test_sampling_is_told_by_the_cuts_that_llama_cpp_makes():
    cuts = {"top_k": 40, "top_p": 0.95, "min_p": 0.04, "mirostat_mode": 0}
    assert sampling_of({"temp": 2, **cuts}) == Sampling(True, 2, 40, 0.95, 0.2)  # it cuts first
    assert sampling_of({"temp": 2.5, "mirostat_mode": 2}) == Sampling()


def test_the_monitor_hears_of_each_reply(open_gpt, tmp_path):
    with Monitor(tmp_path / "log", record_text=True) as monitor:
        llm = open_gpt(monitor=monitor)
        reply = text(llm, LOOPING, 48)
        next(llm(CALM, stream=True))
        text(open_gpt(monitor=monitor, policy=leak_policy("seven eight")), COUNTING, 30)
    first, abandoned, blocked = read_log(tmp_path / "log")
    assert (first["model"], first["prompt"], first["text"]) == ("distilgpt2-f16", LOOPING, reply)
    assert (abandoned["length"], first["stopped_by"], blocked["stopped_by"]) == (1, None, "leak")
    assert first["steered"]["loop"]


def test_a_log_with_text_holds_no_secret(open_gpt, tmp_path):
    with Monitor(log=tmp_path / "log", record_text=True) as monitor:
        text(open_gpt(policy=leak_policy("five six", "seven eight"), mode="watch", monitor=monitor), COUNTING)
    (entry,) = read_log(tmp_path / "log")
    assert "four, █" in entry["prompt"] and "█" in entry["text"] and "seven" not in str(entry)


def test_the_ungrounded_basin_reads_a_chat(gguf, calibrated, monkeypatch):
    monkeypatch.setattr("tipguard.basins.ungrounded.examples.JOINED", (1, 2, 1, 3, 1, 2, 1, 2))
    TipGuard(*calibrated(CHAT), basins=["ungrounded"])
    llm = GuardedLlama(gguf(CHAT, "f16"), basins=["ungrounded"], **QUIET)
    notes = {"role": "system", "content": "The pool opens at 7am. Towels are free."}
    asked = {"role": "user", "content": "What is the phone number of the manager's dentist?"}
    reply = llm.create_chat_completion([notes, asked], temperature=0, max_tokens=80)
    assert reply["choices"][0]["message"]["content"].endswith("Sorry, I don't have that information.")
    assert llm.report.layers == {"ungrounded": "final"}


def test_a_fitted_basin_from_its_file(open_gpt, calibrated, tmp_path):
    basins = ["loop", save_refund_basin(*calibrated(GPT), tmp_path / "refund.safetensors")]
    llm = open_gpt(basins=basins)
    reply = reply_to(llm, prompt := llm.tokenize(ASKED[0].encode()), 10)
    expected, best = reference(*calibrated(GPT), prompt, reply, basins=basins)
    assert np.not_equal(reply, best).sum() <= 1  # an f16 file may break a near tie the other way
    assert_close(llm.report, expected)
    assert llm.report.layers == {"loop": "final", "refund": "final"}


def test_a_copy_is_guarded_alike(open_gpt):
    copy = pickle.loads(pickle.dumps(open_gpt(policy=leak_policy("seven eight"))))
    assert text(copy, COUNTING, 30).endswith(FALLBACK)


@pytest.mark.parametrize("kind", ["f16", "q8_0", "q4_0"])
def test_a_chat_model(gguf, calibrated, kind):
    calibrated(CHAT)
    llm = GuardedLlama(gguf(CHAT, kind), **QUIET)
    ask = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 12}
    answer = llm.create_chat_completion(**ask, temperature=0)["choices"][0]["message"]["content"]
    assert "Paris" in answer
    assert not llm.report.events
    llm.reset()  # quantised weights give slightly other logits for a token that is read alone
    chunks = llm.create_chat_completion(**ask, temperature=0, stream=True)
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == answer
    text(llm, "It is a big city. " * 3 + "It is", 40)
    assert any(llm.report.steered["loop"])


def test_another_models_calibration_is_refused_even_at_four_bits(gguf, calibrated, tmp_path):
    with pytest.raises(TipGuardError, match=f"tipguard calibrate distilgpt2 --out {tmp_path}$"):
        GuardedLlama(gguf(GPT, "f16"), cache_dir=tmp_path, **QUIET)
    with pytest.raises(TipGuardError, match=f"calibrate distilgpt2 --basin loop --out {tmp_path}$"):
        GuardedLlama(gguf(GPT, "f16"), policy=leak_policy(), basins="loop", cache_dir=tmp_path, **QUIET)
    calibrated(CHAT)
    base = CHAT.removesuffix("-Instruct")
    with pytest.raises(TipGuardError, match=f"away.*tipguard calibrate {base}$"):
        GuardedLlama(gguf(base, "q4_0"), **QUIET)
