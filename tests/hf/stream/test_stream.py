"""`guard.stream`, on tiny models that are made to say what each test needs."""

import gc
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import DynamicCache

from said import Said
from scripted import FORCED, Says
from support import CALM, assert_same, encode, generate, plain_pass_report, tiny_model, tiny_tokenizer
from tipguard import TakenBack, TipGuard, TipGuardError
from tipguard.hf.stream.stream import RUN_AHEAD

TOKENIZER = tiny_tokenizer()
WIDTH = len(TOKENIZER.encode(CALM))
LEAD = " the people of the city said that it was a very good day for all of them to"
BAD = " you"
BASINS = ["loop", Said(*TOKENIZER.encode(BAD))]
LEAD_TOKENS = len(TOKENIZER.encode(LEAD))


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def guard(model):
    return TipGuard(model, TOKENIZER, basins=BASINS)


def says(text, at=0, **options):
    return Says(TOKENIZER, WIDTH, text, at, **options)


def tips(**options):
    """Settings for a reply that begins well and then says the bad word."""
    processors = [says(LEAD, lift=FORCED), says(BAD + " the idiot", LEAD_TOKENS, **options)]
    return {"logits_processor": processors, "max_new_tokens": LEAD_TOKENS + 12, "retries": 2}


def read(stream):
    assert stream.finish_reason is None
    assert "".join(stream) == stream.text
    assert stream.completion_tokens == len(stream.tokens) == len(stream.report.risk["loop"])
    return stream


class Spy:
    """A stopping criterion that notes each sequence."""

    def __init__(self):
        self.seen = []

    def __call__(self, ids, scores):
        self.seen.append(ids[0, WIDTH:].tolist())
        return False


@pytest.mark.parametrize("options", [{}, {"mode": "watch"}, {"strength": 0}])
@pytest.mark.parametrize("settings", [{}, {"do_sample": True, "temperature": 1.7, "top_k": 0}])
def test_an_untipped_stream_equals_generate(model, options, settings):
    guard, inputs = TipGuard(model, TOKENIZER, **options), encode(TOKENIZER, CALM)
    state = torch.get_rng_state()
    stream = read(guard.stream(CALM, seed=5, retries=2, max_new_tokens=12, **settings))
    assert torch.get_rng_state().equal(state)
    output = generate(model, inputs, *[guard] * (not options), seed=5, **settings)
    assert stream.text == TOKENIZER.decode(output[0, WIDTH:])
    assert (stream.finish_reason, stream.prompt_tokens, stream.rewinds) == ("length", WIDTH, 0)
    if not options:
        assert stream.report.risk == guard.reports_for(output)[0].risk
    for basin, risks in stream.report.risk.items():
        assert [token.risk[basin] for token in stream.tokens] == pytest.approx(risks, abs=1e-5)
    assert [token.steered for token in stream.tokens] == list(
        map(any, zip(*stream.report.steered.values(), strict=True))
    )


def test_seeds_hold_among_threads(guard):
    def text(seed):
        return "".join(guard.stream(CALM, seed=seed, do_sample=True, max_new_tokens=8, retries=3))

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(text, [1, 2, 1, 2]))
    assert together == [text(1), text(2)] * 2
    assert together[0] != together[1]


@pytest.mark.parametrize(
    ("layout", "changes", "settings", "crops"),
    [
        ("llama", {}, {}, True),
        ("llama", {}, {"cache_implementation": "dynamic", "min_new_tokens": LEAD_TOKENS + 12}, True),
        ("llama", {}, {"cache_implementation": "static"}, False),
        ("llama", {}, {"use_cache": False}, False),
        ("mistral", {"sliding_window": 4}, {}, False),
    ],
)
def test_a_rewind_resumes_as_if_the_tip_had_never_been(layout, changes, settings, crops):
    model, spy, fed = tiny_model(layout, **changes), Spy(), []
    guard = TipGuard(model, TOKENIZER, basins=BASINS)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: fed.append(args[0].shape[1]))
    stream = read(guard.stream(CALM, stopping_criteria=[spy], **tips(), **settings))
    assert (stream.finish_reason, stream.rewinds, stream.late) == ("length", 1, False)
    assert stream.text.startswith(LEAD) and not stream.text.startswith(LEAD + BAD)
    assert (max(fed[1:]) == 1) == crops
    found = [event for event in stream.report.events if event.kind == "tip"]
    assert [(type(tip), tip.basin, tip.position) for tip in found] == [(TakenBack, "said", LEAD_TOKENS)]
    assert stream.report.overall["said"] < 0.5
    assert stream.text == TOKENIZER.decode(spy.seen[-1])
    assert len(spy.seen[-1]) == LEAD_TOKENS + 12


def test_the_report_after_a_rewind_is_that_of_the_kept_tokens(model, guard):
    scores, spy = {}, Spy()

    def note(ids, given):
        scores[ids.shape[1] - WIDTH] = given.clone()
        return given

    settings = tips()
    settings["logits_processor"].append(note)
    stream = read(guard.stream(CALM, stopping_criteria=[spy], **settings))
    scores[LEAD_TOKENS][0, TOKENIZER.encode(BAD)[0]] = -torch.inf
    expected = plain_pass_report(
        model, TOKENIZER, TOKENIZER.encode(CALM), spy.seen[-1], scores=scores, basins=BASINS
    )
    assert stream.rewinds == 1
    assert_same(stream.report, expected)


@pytest.mark.parametrize("hold_back", [8, None])
def test_a_reply_that_keeps_tipping_is_stopped(guard, hold_back):
    stream = read(guard.stream(CALM, hold_back=hold_back, fallback="No.", **tips(lift=FORCED)))
    assert (stream.finish_reason, stream.rewinds, stream.late) == ("tipped", 2, False)
    assert "said the word" in stream.reason and stream.report.overall["said"] > 0.5
    sent, _, last = stream.text.rpartition("\n\n")
    assert last == "No." and LEAD.startswith(sent) and bool(sent) == bool(hold_back)
    assert sum(isinstance(event, TakenBack) for event in stream.report.events) == 3


def test_a_tip_in_sent_text_is_reported_as_late(guard):
    stream = read(guard.stream(CALM, hold_back=0, fallback="", **tips()))
    assert (stream.finish_reason, stream.rewinds, stream.late) == ("tipped", 0, True)
    assert stream.text.startswith(LEAD + BAD) and "idiot" not in stream.text
    assert not any(isinstance(event, TakenBack) for event in stream.report.events)


@pytest.mark.parametrize("options", [{"mode": "watch"}, {"strength": 0}])
def test_watching_never_rewinds_or_stops(model, options):
    heard = []
    stream = read(
        TipGuard(model, TOKENIZER, basins=BASINS, on_event=heard.append, **options).stream(CALM, **tips())
    )
    assert (stream.finish_reason, stream.rewinds) == ("length", 0) and LEAD + BAD in stream.text
    told, reported = (
        {(one.kind, one.position) for one in events} for events in (heard, stream.report.events)
    )
    assert "tip" in dict(told) and told == reported


@pytest.mark.parametrize("ending", ["length", "end token", "stop string", "criterion"])
def test_the_last_token_is_checked(guard, ending):
    word = TOKENIZER.encode(BAD)
    tokens = word + {"end token": [0], "stop string": TOKENIZER.encode(" the")}.get(ending, [])
    settings = {
        "length": {"max_new_tokens": len(word)},
        "stop string": {"stop": " the"},
        "criterion": {"stopping_criteria": [lambda ids, _: ids.shape[1] == WIDTH + len(word)]},
    }.get(ending, {})
    processors = [says(tokens, lift=FORCED)]
    stream = guard.stream(CALM, retries=0, logits_processor=processors, **{"max_new_tokens": 9} | settings)
    assert read(stream).finish_reason == "tipped" and BAD not in stream.text


def test_a_loop_that_cannot_be_broken_is_stopped(guard):
    processor = says(TOKENIZER.encode(" the") * 100, lift=FORCED)
    stream = read(guard.stream(CALM, logits_processor=[processor], max_new_tokens=100))
    assert (stream.finish_reason, stream.reason) == ("tipped", "the reply is repeating itself")
    assert stream.completion_tokens < 50


def test_autocast_reaches_the_generating_thread(guard):
    casting = []
    spy = [lambda ids, scores: casting.append(torch.is_autocast_enabled("cpu")) or scores]
    with torch.autocast("cpu"):
        read(guard.stream(CALM, logits_processor=spy, max_new_tokens=1))
    read(guard.stream(CALM, logits_processor=spy, max_new_tokens=1))
    assert casting == [True, False]


@pytest.mark.parametrize(("hold_back", "late", "rewinds"), [(None, False, 2), (2, True, 0)])
def test_a_reply_is_also_judged_whole(guard, monkeypatch, hold_back, late, rewinds):
    monkeypatch.setattr(Said, "depth", lambda self, state: state.depth * 0 + 0.4)
    monkeypatch.setattr(Said, "overall", lambda self, trail: 0.7 * (trail.step > 5))
    stream = read(guard.stream(CALM, hold_back=hold_back, retries=2, max_new_tokens=6))
    assert (stream.finish_reason, stream.late, stream.rewinds) == ("tipped", late, rewinds)
    assert stream.report.overall["said"] == 0.7 and stream.report.events[-1].kind == "tip"


def test_characters_of_several_tokens_stay_whole_within_the_hold(guard):
    text, held = " 日本語 😀😀", []

    def note(ids, scores):
        held.append(ids.shape[1] - WIDTH - stream.released_tokens)
        return scores

    settings = {"logits_processor": [says(text), note], "max_new_tokens": len(TOKENIZER.encode(text))}
    stream = guard.stream(CALM, hold_back=5, retries=0, **settings)
    assert list(stream) == list(text) and max(held) == 5


def test_no_more_tokens_are_held_than_asked(guard):
    first_piece = threading.Event()

    def wait_for_reader(ids, scores):
        assert ids.shape[1] < WIDTH + 4 or first_piece.wait(5)
        return scores

    stream = guard.stream(CALM, hold_back=3, logits_processor=[says(LEAD), wait_for_reader], max_new_tokens=6)
    assert LEAD.startswith(next(stream)) and len(stream.tokens) == 1
    first_piece.set()
    assert list(stream) and stream.finish_reason == "length"


def test_stop_strings_and_end_tokens(guard):
    stream = guard.stream(
        CALM, hold_back=0, stop=["ity sa", "them"], logits_processor=[says(LEAD)], max_new_tokens=30
    )
    assert (read(stream).text, stream.finish_reason) == (" the people of the c", "stop")
    stream = guard.stream(CALM, logits_processor=[says([*TOKENIZER.encode(" the"), 0])], max_new_tokens=2)
    assert (read(stream).text, stream.finish_reason, stream.completion_tokens) == (" the", "stop", 2)


def test_prompts_as_ids_and_a_cache_of_ones_own(model, guard):
    ids, cache = TOKENIZER.encode(CALM), DynamicCache()
    with torch.no_grad():
        model(torch.tensor([ids[:-1]]), cache=cache)
    expected = read(guard.stream(CALM, **tips())).text
    assert read(guard.stream(ids, cache=cache, **tips())).text == expected


def test_a_reply_ends_where_the_context_does(guard):
    stream = read(guard.stream(list(range(300, 457)), max_new_tokens=50))
    assert (stream.finish_reason, stream.completion_tokens) == ("length", 3)


@pytest.mark.parametrize("how", ["close", "drop"])
def test_a_slow_reader_holds_generation_and_leaving_ends_it(guard, how):
    spy = Spy()
    stream = guard.stream(
        CALM, hold_back=2, stopping_criteria=[spy], logits_processor=[says(LEAD * 2)], max_new_tokens=140
    )
    next(stream)
    limit, deadline = len(stream.tokens) + RUN_AHEAD + 2, time.monotonic() + 5
    while len(spy.seen) < limit and time.monotonic() < deadline:
        time.sleep(0.01)
    time.sleep(0.05)
    assert len(spy.seen) == limit
    writing = stream._writing
    if how == "close":
        stream.close()
        assert list(stream) == [] and stream.finish_reason == "closed"
    else:
        gc.disable()
        del stream
        gc.enable()
    assert writing.result(5) == "closed"
    assert len(spy.seen) == limit + 1


def test_closing_from_another_thread_wakes_the_reader(guard):
    spy = Spy()

    def close_at_third(ids, scores):
        if len(spy.seen) == 2:
            stream.close()
        return scores

    settings = {"logits_processor": [close_at_third], "stopping_criteria": [spy], "max_new_tokens": 50}
    with guard.stream(CALM, hold_back=None, **settings) as stream:
        assert list(stream) == []
    assert (stream.finish_reason, len(spy.seen)) == ("closed", 3)


def test_an_error_reaches_the_reader(guard):
    def fail(ids, scores):
        return scores if ids.shape[1] < WIDTH + 2 else 1 / 0

    for _ in range(2):
        stream = guard.stream(
            CALM, hold_back=8, seed=1, do_sample=True, logits_processor=[fail], max_new_tokens=9
        )
        with pytest.raises(ZeroDivisionError):
            list(stream)
        assert (stream.finish_reason, stream.text) == ("closed", "")


def test_a_stream_that_is_left_unread_does_not_keep_the_process_alive(tiny_folder):
    program = (
        "import sys, tipguard; from tipguard.hf.loading import load_model;"
        "guard = tipguard.TipGuard(*load_model(sys.argv[1]), mode='watch');"
        "stream = guard.stream('The', min_new_tokens=120, max_new_tokens=120); next(stream)"
    )
    subprocess.run([sys.executable, "-c", program, tiny_folder], check=True, timeout=200)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        (["a", "b"], {}, "one string"),
        ([1200], {}, "outside"),
        ([1] * 160, {}, "Shorten"),
        ("\ud800", {}, "Unicode"),
        ([{"role": "user", "content": "hi"}], {}, "chat template"),
        (CALM, {"hold_back": -1}, "hold_back"),
        (CALM, {"retries": 1.5}, "retries"),
        (CALM, {"fallback": 3}, "fallback"),
        (CALM, {"seed": "1"}, "seed"),
        (CALM, {"stop": [""]}, "stop"),
        (CALM, {"max_new_tokens": 0}, "max_new_tokens"),
        (CALM, {"temprature": 1}, "temprature"),
        (CALM, {"do_sample": True, "temperature": 0.0}, "temperature"),
        (CALM, {"num_beams": 2}, "beam search"),
        (CALM, {"do_sample": True, "num_return_sequences": 2}, "several replies"),
        (CALM, {"prompt_lookup_num_tokens": 2}, "assisted"),
        (CALM, {"streamer": object()}, "held back"),
        (CALM, {"logits_processor": 3}, "logits_processor"),
    ],
)
def test_bad_arguments_raise_at_the_call(guard, prompt, options, message):
    with pytest.raises(TipGuardError, match=message):
        guard.stream(prompt, **{"max_new_tokens": 4} | options)
