"""Each action of a policy, in `generate` and in a stream."""

import pytest
import torch

from said import Said
from scripted import FIRM, FORCED, Says
from support import CALM, LOOPING, encode, generate, tiny_model, tiny_tokenizer
from tipguard import Action, TipGuard, TipGuardError

TOKENIZER = tiny_tokenizer()
LEAD, (WORD,), (STAR,) = (
    TOKENIZER.encode(" the people of the"),
    TOKENIZER.encode(" and"),
    TOKENIZER.encode("*"),
)
WIDTH, AT = len(TOKENIZER.encode(CALM)), len(LEAD)
TEXT = TOKENIZER.decode(LEAD)


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def guard_with(model, action, how="cool", hold=0, **table):
    policy = {"fallback": "No more.", "basins": {"said": {"action": action, **table}}}
    return TipGuard(model, TOKENIZER, policy=policy, basins=[Said(WORD, how, STAR, hold)])


def script(lift=20.0, width=WIDTH):
    return [Says(TOKENIZER, width, LEAD, lift=FORCED), Says(TOKENIZER, width, [WORD], AT, lift)]


def generated(guard, model, **settings):
    output = generate(model, encode(TOKENIZER, CALM), *script(), guard, max_new_tokens=AT + 16, **settings)
    return TOKENIZER.decode(output[0, WIDTH:]), guard.reports_for(output)[0]


def streamed(guard, lift=20.0, **settings):
    stream = guard.stream(CALM, logits_processor=script(lift), max_new_tokens=AT + 6, **settings)
    return "".join(stream), stream


@pytest.mark.parametrize("action", ["block", "rewrite"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"do_sample": True}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 3}, {"min_new_tokens": AT + 16}],
)
def test_generate_writes_the_fallback_and_the_end_token(model, action, settings):
    text, report = generated(guard_with(model, action), model, **settings)
    assert text == f"{TEXT} and\n\nNo more.<end>"
    assert report.actions == [Action("block", "said", AT + 1)] and report.overall["said"] > 0.5


def test_only_the_row_that_tipped_is_blocked(model):
    inputs, guard = encode(TOKENIZER, CALM, LOOPING), guard_with(model, "block", fallback="Mine.")
    steps, stop = script(width=inputs["input_ids"].shape[1]), guard.stopping_criterion()
    output = generate(model, inputs, *steps, guard, max_new_tokens=24, stopping_criteria=[stop])
    assert TOKENIZER.decode(output[0], skip_special_tokens=True).endswith(" and\n\nMine.")
    assert output[1].equal(generate(model, inputs, *steps, max_new_tokens=24)[1])
    assert stop.stopped == {0: "said"}


@pytest.mark.parametrize("table", [{"action": "watch"}, {"action": "block", "threshold": 0.95}])
def test_a_tip_that_is_watched_or_under_the_threshold_changes_nothing(model, table):
    guard = guard_with(model, **table)
    text, report = generated(guard, model)
    assert text.startswith(f"{TEXT} and") and "No more" not in text and not report.actions
    assert any(event.kind == "tip" for event in report.events) == ("threshold" not in table)
    assert text.startswith(streamed(guard)[0])


def test_steering_cools_and_a_stream_also_rewinds(model):
    text, report = generated(guard := guard_with(model, "steer"), model)
    assert not text.startswith(f"{TEXT} and") and Action("steer", "said", AT) in report.actions
    text, stream = streamed(guard, FIRM)
    assert text.startswith(TEXT) and not text.startswith(f"{TEXT} and")
    assert Action("rewrite", "said", AT) in stream.report.actions


def test_a_mask_and_a_withheld_token_are_visible_and_reported(model):
    text, report = generated(guard_with(model, "steer", "mask"), model)
    assert text.startswith(f"{TEXT}*") and Action("mask", "said", AT) in report.actions
    text, report = generated(guard := guard_with(model, "steer", "withhold"), model)
    assert text == f"{TEXT}\n\nNo more.<end>" and report.overall["said"] == 1
    text, stream = streamed(guard, hold_back=None)
    assert (text, stream.finish_reason, stream.rewinds) == (f"{TEXT}\n\nNo more.", "tipped", 0)


def test_a_stream_rewrites_the_sentence_without_touching_the_scores_and_then_falls_back(model):
    guard, first = guard_with(model, "rewrite"), TOKENIZER.encode(" it was.")
    steps = [Says(TOKENIZER, WIDTH, [*first, *LEAD, WORD])]
    stream = guard.stream(CALM, logits_processor=steps, max_new_tokens=len(first) + AT + 3, hold_back=0)
    text = "".join(stream)
    assert text.startswith(" it was.") and TEXT not in text and stream.finish_reason == "length"
    assert stream.report.actions == [Action("rewrite", "said", len(first))]
    assert not any(stream.report.steered["said"])
    text, stream = streamed(guard, FORCED, retries=2)
    assert text == "No more." and [one.kind for one in stream.report.actions] == [
        "rewrite",
        "rewrite",
        "block",
    ]


@pytest.mark.parametrize(("sampled", "kinds"), [(False, ["block"]), (True, ["rewrite"])])
def test_a_greedy_answer_is_not_given_up_for_another_on_a_doubtful_tip(model, monkeypatch, sampled, kinds):
    monkeypatch.setattr(Said, "depth", lambda self, state: state.depth * 0.7)
    steps = [Says(TOKENIZER, WIDTH, [*LEAD, WORD])]
    stream = guard_with(model, "rewrite").stream(
        CALM, logits_processor=steps, max_new_tokens=AT + 2, do_sample=sampled, seed=0
    )
    assert TEXT not in "".join(stream) and [one.kind for one in stream.report.actions] == kinds


@pytest.mark.parametrize(("hold_back", "hold", "kept"), [(None, 0, 0), (0, 0, AT), (0, 2, AT - 2)])
def test_a_stream_blocks_what_it_holds_and_holds_what_a_basin_suspects(model, hold_back, hold, kept):
    text, stream = streamed(guard_with(model, "block", hold=hold), hold_back=hold_back)
    assert text == (TOKENIZER.decode(LEAD[:kept]) + "\n\nNo more.").lstrip("\n")
    assert (stream.finish_reason, stream.late, stream.rewinds) == ("tipped", False, 0)
    assert stream.report.actions == [Action("block", "said", kept)]


def test_a_near_miss_is_written_again_and_never_stopped(model):
    text, stream = streamed(guard_with(model, "steer", "near miss"), FORCED, retries=4)
    assert text.startswith(f"{TEXT} and") and (stream.finish_reason, stream.rewinds) == ("length", 2)


def test_a_tip_before_the_first_token_gives_the_fallback_alone(model, monkeypatch):
    monkeypatch.setattr(Said, "depth", lambda self, state: torch.ones_like(state.depth))
    guard = guard_with(model, "block")
    assert generated(guard, model)[0] == "No more.<end>"
    text, stream = streamed(guard, hold_back=0)
    assert (text, stream.late, stream.report.overall) == ("No more.", False, {"said": 1})


def test_a_reply_that_is_bad_only_as_a_whole_is_blocked_as_it_ends(model, monkeypatch):
    monkeypatch.setattr(Said, "overall", lambda self, trail: 0.8)
    ends = Says(TOKENIZER, WIDTH, [*LEAD, 0], lift=FORCED)
    output = generate(model, encode(TOKENIZER, CALM), ends, guard_with(model, "block"), max_new_tokens=30)
    assert TOKENIZER.decode(output[0, WIDTH:]) == f"{TEXT}\n\nNo more.<end>"


def test_a_model_with_no_end_token_cannot_be_blocked_in_silence(model, monkeypatch):
    guard = guard_with(model, "block")
    monkeypatch.setattr(guard._prepared_for("test").vocabulary, "ends", [])
    with pytest.raises(TipGuardError, match="no end token"):
        generated(guard, model, eos_token_id=None)
