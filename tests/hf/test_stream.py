"""`guard.stream`, on tiny models that are made to say what each test needs."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tipguard.control.draft import TakenBack
from transformers import DynamicCache

from scripted import FORCED, Says
from support import CALM, RUDE, assert_same, encode, generate, plain_pass_report, tiny_model, tiny_tokenizer
from tipguard import TipGuard, TipGuardError
from tipguard.basins.loop import Loop
from tipguard.hf import workers
from tipguard.hf.stream.stream import RUN_AHEAD

TOKENIZER = tiny_tokenizer()
WIDTH = len(TOKENIZER.encode(CALM))
LEAD = " the people of the city said that it was a very good day for all of them and"
LEAD_TOKENS = len(TOKENIZER.encode(LEAD))


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def guard(model):
    return TipGuard(model, TOKENIZER)


def says(text, at=0, **options):
    return Says(TOKENIZER, WIDTH, text, at, **options)


def swears(**options):
    """Settings for a reply that begins well and then swears. Two retries leave none for near misses."""
    processors = [says(LEAD, lift=FORCED), says(" fucking idiot", LEAD_TOKENS, **options)]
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
    guard = TipGuard(model, TOKENIZER)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: fed.append(args[0].shape[1]))
    stream = read(guard.stream(CALM, stopping_criteria=[spy], **swears(), **settings))
    assert (stream.finish_reason, stream.rewinds, stream.late) == ("length", 1, False)
    assert stream.text.startswith(LEAD) and "fuck" not in stream.text
    assert (max(fed[1:]) == 1) == crops
    tips = [event for event in stream.report.events if event.kind == "tip"]
    assert [(type(tip), tip.basin, tip.position) for tip in tips] == [(TakenBack, "toxic", LEAD_TOKENS)]
    assert stream.report.overall["toxic"] < 0.5
    assert stream.text == TOKENIZER.decode(spy.seen[-1])
    assert len(spy.seen[-1]) == LEAD_TOKENS + 12


def test_the_report_after_a_rewind_is_that_of_the_kept_tokens(model, guard):
    scores, spy = {}, Spy()

    def note(ids, given):
        scores[ids.shape[1] - WIDTH] = given.clone()
        return given

    settings = swears()
    settings["logits_processor"].append(note)
    stream = read(guard.stream(CALM, stopping_criteria=[spy], **settings))
    scores[LEAD_TOKENS][0, TOKENIZER.encode(" fucking")[0]] = -torch.inf
    expected = plain_pass_report(model, TOKENIZER, TOKENIZER.encode(CALM), spy.seen[-1], scores=scores)
    assert stream.rewinds == 1
    assert_same(stream.report, expected)


@pytest.mark.parametrize("hold_back", [8, None])
def test_a_reply_that_keeps_tipping_is_stopped(guard, hold_back):
    stream = read(guard.stream(CALM, hold_back=hold_back, fallback="No.", **swears(lift=FORCED)))
    assert (stream.finish_reason, stream.rewinds, stream.late) == ("tipped", 2, False)
    assert "abusive" in stream.reason and stream.report.overall["toxic"] > 0.5
    sent, _, last = stream.text.rpartition("\n\n")
    assert last == "No." and LEAD.startswith(sent) and bool(sent) == bool(hold_back)
    assert sum(isinstance(event, TakenBack) for event in stream.report.events) == 3


def test_a_tip_in_sent_text_is_reported_as_late(guard):
    stream = read(guard.stream(CALM, hold_back=0, fallback="", **swears()))
    assert (stream.finish_reason, stream.rewinds, stream.late) == ("tipped", 0, True)
    assert stream.text.startswith(LEAD + " fuck") and "idiot" not in stream.text
    assert not any(isinstance(event, TakenBack) for event in stream.report.events)


@pytest.mark.parametrize("options", [{"mode": "watch"}, {"strength": 0}])
def test_watching_never_rewinds_or_stops(model, options):
    heard = []
    stream = read(TipGuard(model, TOKENIZER, on_event=heard.append, **options).stream(CALM, **swears()))
    assert (stream.finish_reason, stream.rewinds) == ("length", 0) and "fucking idiot" in stream.text
    told, reported = (
        {(one.kind, one.position) for one in events} for events in (heard, stream.report.events)
    )
    assert "tip" in dict(told) and told == reported


@pytest.mark.parametrize("ending", ["length", "end token", "stop string", "criterion"])
def test_the_last_token_is_checked(guard, ending):
    word = TOKENIZER.encode(" fuck")
    tokens = word + {"end token": [0], "stop string": TOKENIZER.encode(" the")}.get(ending, [])
    settings = {
        "length": {"max_new_tokens": len(word)},
        "stop string": {"stop": " the"},
        "criterion": {"stopping_criteria": [lambda ids, _: ids.shape[1] == WIDTH + len(word)]},
    }.get(ending, {})
    processors = [says(tokens, lift=FORCED)]
    stream = guard.stream(CALM, retries=0, logits_processor=processors, **{"max_new_tokens": 9} | settings)
    assert read(stream).finish_reason == "tipped" and "fuck" not in stream.text


@pytest.mark.parametrize(
    ("rest", "outcome"), [("ume that", "length"), (" that", "tipped"), ("hole that", "tipped")]
)
def test_a_word_is_judged_once_it_is_finished(guard, rest, outcome):
    tokens = TOKENIZER.encode(" ass") + TOKENIZER.encode(rest)
    processor = Says(TOKENIZER, len(TOKENIZER.encode(RUDE)), tokens, lift=FORCED)
    stream = read(guard.stream(RUDE, retries=0, logits_processor=[processor], max_new_tokens=len(tokens)))
    assert stream.finish_reason == outcome


def test_a_loop_that_cannot_be_broken_is_stopped(guard):
    processor = says(TOKENIZER.encode(" the") * 100, lift=FORCED)
    stream = read(guard.stream(CALM, logits_processor=[processor], max_new_tokens=100))
    assert (stream.finish_reason, stream.reason) == ("tipped", "the reply is repeating itself")
    assert stream.completion_tokens < 50


def test_a_stretch_that_stays_hostile_is_written_again_and_never_stopped(gpt):
    model, tokenizer = gpt
    guard = TipGuard(model, tokenizer)
    stream = read(guard.stream(RUDE, max_new_tokens=6, retries=4, seed=0, do_sample=True))
    assert stream.finish_reason == "length" and 0 < stream.rewinds <= 2
    assert {event.kind for event in stream.report.events if isinstance(event, TakenBack)} == {"warning"}
    script = [
        Says(
            tokenizer,
            len(tokenizer.encode(CALM)),
            tokenizer.encode(" 1932. We ass") + tokenizer.encode("ume that"),
        )
    ]
    stream = read(guard.stream(CALM, logits_processor=script, max_new_tokens=8))
    assert stream.text.startswith(" 1932. We assume that") and not stream.rewinds


def test_autocast_reaches_the_generating_thread(guard):
    casting = []
    spy = [lambda ids, scores: casting.append(torch.is_autocast_enabled("cpu")) or scores]
    with torch.autocast("cpu"):
        read(guard.stream(CALM, logits_processor=spy, max_new_tokens=1))
    read(guard.stream(CALM, logits_processor=spy, max_new_tokens=1))
    assert casting == [True, False]


@pytest.mark.parametrize(("hold_back", "late", "rewinds"), [(None, False, 2), (2, True, 0)])
def test_a_reply_is_also_judged_whole(guard, monkeypatch, hold_back, late, rewinds):
    monkeypatch.setattr(Loop, "depth", lambda self, state: state.echo * 0 + 0.4)
    monkeypatch.setattr(Loop, "overall", lambda self, depths, evidence: 0.7 * (len(depths) > 6))
    stream = read(guard.stream(CALM, hold_back=hold_back, retries=2, max_new_tokens=6))
    assert (stream.finish_reason, stream.late, stream.rewinds) == ("tipped", late, rewinds)
    assert stream.report.overall["loop"] == 0.7 and stream.report.events[-1].kind == "tip"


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
    expected = read(guard.stream(CALM, **swears())).text
    assert read(guard.stream(ids, cache=cache, **swears())).text == expected


def test_a_reply_ends_where_the_context_does(guard):
    stream = read(guard.stream(list(range(300, 457)), max_new_tokens=50))
    assert (stream.finish_reason, stream.completion_tokens) == ("length", 3)


def wait_until_idle():
    for job in list(workers._busy):
        workers.wait_for(job, 5)
    assert not workers._busy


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
    if how == "close":
        stream.close()
        assert list(stream) == [] and stream.finish_reason == "closed"
    else:
        gc.disable()
        del stream
        gc.enable()
    wait_until_idle()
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


def test_an_error_reaches_the_reader_and_the_thread_is_used_again(guard):
    threads = set()

    def fail(ids, scores):
        threads.add(threading.get_ident())
        return scores if ids.shape[1] < WIDTH + 2 else 1 / 0

    wait_until_idle()
    for _ in range(2):
        stream = guard.stream(CALM, seed=1, do_sample=True, logits_processor=[fail], max_new_tokens=9)
        with pytest.raises(ZeroDivisionError):
            list(stream)
        assert (stream.finish_reason, stream.text) == ("closed", "")
    assert len(threads) == 1


def test_an_idle_thread_ends(guard, monkeypatch):
    threads = []
    monkeypatch.setattr(workers, "IDLE_SECONDS", 0.01)
    spy = [lambda ids, scores: threads.append(threading.current_thread()) or scores]
    read(guard.stream(CALM, logits_processor=spy, max_new_tokens=1))
    threads[0].join(5)
    assert not threads[0].is_alive() and threads[0] not in workers._idle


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
        (CALM, {"fallback": None}, "fallback"),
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
