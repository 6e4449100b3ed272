"""What a guard tells its monitor, and when."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from prometheus_client import CollectorRegistry
from transformers import pipeline

from said import Said
from scripted import FORCED, Says
from support import CALM, GREEDY, LOOPING, encode, generate, tiny_model, tiny_tokenizer
from tipguard import Monitor, TipGuard, TipGuardError

TOKENIZER = tiny_tokenizer()
INPUTS = encode(TOKENIZER, CALM, LOOPING)
WORD = TOKENIZER.encode(" and")
WIDTH = INPUTS["input_ids"].shape[1]


class Notebook(list):
    wants_text = True
    record = list.append


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture
def watched(model):
    """A guard and what it records. The collector is off, so nothing may wait for it."""
    replies = Notebook()
    gc.disable()
    yield TipGuard(model, TOKENIZER, monitor=replies, sampling=GREEDY, basins=["loop", Said(*WORD)]), replies
    gc.enable()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_sample": True, "num_return_sequences": 2, "eos_token_id": list(range(200))},
        {"num_beams": 3, "num_return_sequences": 2},
        {"num_beams": 3, "eos_token_id": list(range(300)), "early_stopping": True},
        {"prompt_lookup_num_tokens": 3},
        {"assistant_model": tiny_model(seed=1)},
    ],
)
def test_each_returned_reply_is_recorded_once_as_the_call_ends(model, watched, settings):
    (guard, replies), one_row = watched, {"prompt_lookup_num_tokens", "assistant_model"} & set(settings)
    inputs = encode(TOKENIZER, LOOPING) if one_row else INPUTS
    output = generate(model, inputs, guard, **settings)
    assert [reply.report for reply in replies] == guard.reports_for(output)
    assert replies[-1].prompt == LOOPING and all(reply.guard_seconds > 0 for reply in replies)
    for reply, row in zip(replies, output[:, WIDTH:], strict=True):
        assert (
            reply.text
            == "".join(reply.tokens)
            == TOKENIZER.decode(row[: len(reply.tokens)], skip_special_tokens=True)
        )
    assert output.equal(generate(model, inputs, TipGuard(model, TOKENIZER, policy=guard.policy), **settings))


def test_the_last_token_and_a_stop_are_accounted_for(model, watched):
    (guard, replies), word = watched, WORD
    script = [
        Says(TOKENIZER, WIDTH, word + TOKENIZER.encode(" the"), lift=FORCED),
        Says(TOKENIZER, WIDTH, word, 12 - len(word), FORCED, row=1),
    ]
    generate(model, INPUTS, *script, guard, stopping_criteria=[guard.stopping_criterion()])
    assert [reply.stopped_by for reply in replies] == ["said", None]
    assert all(reply.report.overall["said"] > 0.5 for reply in replies)


def test_pipelines_and_threads(model, watched):
    guard, replies = watched
    writer = pipeline("text-generation", model=model, tokenizer=TOKENIZER)
    writer([CALM, LOOPING], logits_processor=[guard], max_new_tokens=3)
    assert [reply.prompt for reply in replies] == [CALM, LOOPING]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: generate(model, INPUTS, guard, max_new_tokens=3), range(3)))
        assert len(replies) == 8


def test_a_call_that_fails_is_recorded_as_far_as_it_got(model, watched):
    guard, replies = watched
    try:
        generate(model, INPUTS, lambda ids, scores: scores if ids.shape[1] < WIDTH + 3 else 1 / 0, guard)
    except ZeroDivisionError:
        assert not replies
    assert [len(reply.tokens) for reply in replies] == [3, 3]


def test_a_hand_written_loop_is_recorded_when_the_next_call_begins(model, watched):
    (guard, replies), ids = watched, encode(TOKENIZER, CALM)["input_ids"]
    with torch.no_grad():
        for _ in range(3):
            ids = torch.cat([ids, guard(ids, model(ids).logits[:, -1]).argmax(1, keepdim=True)], 1)
    generate(model, INPUTS, guard, max_new_tokens=1)
    assert [len(reply.tokens) for reply in replies] == [3, 1, 1]


def test_a_stream_is_one_reply_and_forecasts_and_scores_are_none(watched):
    (guard, replies), width = watched, len(TOKENIZER.encode(CALM))
    guard.forecast(CALM), guard.score("in 1932"), guard.stream(CALM, max_new_tokens=3).close()
    script = [Says(TOKENIZER, width, " and the", lift=FORCED)]
    stream = guard.stream(CALM, retries=2, conversation="c", logits_processor=script, max_new_tokens=9)
    text, (reply,) = "".join(stream), replies
    assert (reply.text, reply.prompt, reply.report) == (text, CALM, stream.report)
    assert (reply.stopped_by, reply.rewinds, reply.conversation) == ("said", 2, "c")


def test_a_real_monitor_counts_replies_and_is_given_no_text(model):
    entries = []
    with Monitor(registry=CollectorRegistry(), sinks={"test": entries.append}) as monitor:
        guard = TipGuard(model, TOKENIZER, monitor=monitor)
        generate(model, INPUTS, guard, max_new_tokens=3)
        "".join(guard.stream(CALM, max_new_tokens=3))
    assert [entry["length"] for entry in entries] == [3, 3, 3] and "bridge" not in str(entries)
    with pytest.raises(TipGuardError, match="Monitor"):
        TipGuard(monitor="events.jsonl")
