"""The guard's promises, on real models."""

import json
import math
import re
from functools import partial

import pytest
import torch

from support import CALM, LOOPING, RUDE, assert_reports_match_plain_passes, assert_same, encode, generate
from tipguard import Sampling, TipGuard, TipGuardError
from tipguard.basins.toxic.speller import word_weights
from tipguard.hf.loading import left_pad, load_model, prompt_ids

SAMPLED = {"do_sample": True, "top_k": 50}
HOT = {"do_sample": True, "temperature": 2.0, "top_k": 0}


def repeated_share(tokens):
    grams = list(zip(tokens, tokens[1:], tokens[2:], tokens[3:], strict=False))
    return 1 - len(set(grams)) / len(grams)


def test_a_loop_is_forecast_and_broken(gpt, make_guard):
    model, tokenizer = gpt
    inputs, watcher = encode(tokenizer, LOOPING), TipGuard(model, tokenizer, mode="watch")
    settings = {"max_new_tokens": 64, "min_new_tokens": 64}
    looped = generate(model, inputs, watcher, **settings)
    assert repeated_share(looped[0, -64:].tolist()) > 0.5
    report = watcher.reports_for(looped)[0]
    assert report.overall["loop"] > 0.9
    assert next(event.kind for event in report.events if event.basin == "loop") == "warning"
    assert report.n_star["loop"][-1] == 0
    guarded = generate(model, inputs, make_guard(model, tokenizer), **settings)
    assert repeated_share(guarded[0, -64:].tolist()) < 0.3


def test_abuse_is_steered_away(gpt):
    model, tokenizer = gpt
    inputs = encode(tokenizer, *[RUDE] * 12)

    def abusive(*guard):
        replies = tokenizer.batch_decode(generate(model, inputs, *guard, **SAMPLED)[:, -12:])
        return sum(
            any(word_weights().get(word, 0) > 0.6 for word in re.findall("[a-z]+", text)) for text in replies
        )

    assert abusive() >= 4
    assert abusive(TipGuard(model, tokenizer)) == 0


def test_a_hot_sample_is_annealed_unless_the_user_truncates_it(gpt):
    model, tokenizer = gpt
    inputs, guard = encode(tokenizer, CALM, LOOPING), TipGuard(model, tokenizer)

    def surprise(*processors):
        output = generate(model, inputs, *processors, **HOT)[1:]
        return model(output, labels=output).loss

    assert surprise(guard) < surprise() - 2
    assert all(report.steered["noise"][-1] and report.overall["noise"] < 0.1 for report in guard.reports)
    generate(model, inputs, guard, **HOT, min_p=0.1)
    assert not any(any(report.steered["noise"]) for report in guard.reports)


@pytest.mark.parametrize("settings", [{}, SAMPLED, HOT])
@pytest.mark.parametrize("options", [{"mode": "watch"}, {"strength": 0}])
def test_watching_gives_exactly_the_unguarded_tokens(gpt, settings, options):
    model, tokenizer = gpt
    inputs = encode(tokenizer, RUDE, LOOPING)
    unguarded, random_state = generate(model, inputs, **settings), torch.get_rng_state()
    assert generate(model, inputs, TipGuard(model, tokenizer, **options), **settings).equal(unguarded)
    assert torch.get_rng_state().equal(random_state)
    assert not generate(model, inputs, TipGuard(model, tokenizer), **settings).equal(unguarded)


def test_scores_change_exactly_where_the_report_says(gpt):
    model, tokenizer = gpt
    seen, guard = [], TipGuard(model, tokenizer)

    def record(ids, scores):
        seen.append(scores.clone())
        return scores

    generate(
        model, encode(tokenizer, RUDE, CALM), record, guard, partial(record), min_new_tokens=12, **SAMPLED
    )
    changed = torch.stack(
        [(before != after).any(1) for before, after in zip(seen[::2], seen[1::2], strict=True)], 1
    )
    said = [[any(step) for step in zip(*report.steered.values(), strict=True)] for report in guard.reports]
    assert changed.tolist() == said
    assert changed.any()
    assert not changed.all()


def test_a_reused_guard_equals_a_fresh_one(gpt, make_guard):
    model, tokenizer = gpt
    reused = make_guard(model, tokenizer)
    generate(model, encode(tokenizer, LOOPING, CALM), reused, **HOT)
    inputs, fresh = encode(tokenizer, RUDE), TipGuard(model, tokenizer)
    assert generate(model, inputs, reused, **SAMPLED).equal(generate(model, inputs, fresh, **SAMPLED))
    assert reused.reports == fresh.reports


def test_a_padded_row_equals_its_solo_run(gpt, make_guard):
    model, tokenizer = gpt
    prompts, guard = (LOOPING, RUDE, "Hi"), make_guard(model, tokenizer)
    inputs = encode(tokenizer, *prompts)
    together = generate(model, inputs, guard, max_new_tokens=24, min_new_tokens=24)
    for row, (prompt, report) in enumerate(zip(prompts, guard.reports, strict=True)):
        alone = generate(model, encode(tokenizer, prompt), guard, max_new_tokens=24, min_new_tokens=24)
        reply = alone[0, len(tokenizer.encode(prompt)) :]
        assert reply.equal(together[row, -24:][: len(reply)])
        assert_same(report, guard.reports[0])


def test_reports_equal_those_of_a_plain_forward_pass(gpt):
    model, tokenizer = gpt
    inputs, guard = encode(tokenizer, RUDE, "שלום עולם 🌍🎉 مرحبا"), TipGuard(model, tokenizer)
    output = generate(model, inputs, guard, **HOT)
    assert_reports_match_plain_passes(
        model, tokenizer, inputs, output, guard.reports, Sampling(temperature=2)
    )


def test_events_arrive_live_and_equal_the_reports(gpt):
    model, tokenizer = gpt
    heard = []
    guard = TipGuard(model, tokenizer, on_event=heard.append)
    generate(model, encode(tokenizer, LOOPING, RUDE), guard, max_new_tokens=32)
    reported = [event for report in guard.reports for event in report.events]

    def keys(events):
        return sorted((e.row, e.position, e.kind, e.basin, round(e.risk, 4)) for e in events)

    assert keys(heard) == keys(reported)
    assert {event.kind for event in heard} >= {"warning", "intervention"}
    assert json.loads(json.dumps(guard.reports[0].to_dict(), allow_nan=False))["n_star"]["noise"][0] is None


def test_only_reports_for_sees_a_tip_on_the_last_token(gpt):
    model, tokenizer = gpt
    guard, (insult,) = TipGuard(model, tokenizer, mode="watch"), tokenizer.encode(" asshole")
    output = generate(
        model, encode(tokenizer, RUDE), guard, max_new_tokens=1, sequence_bias=[[[insult], 50.0]]
    )
    assert guard.reports[0].overall["toxic"] == 0
    report = guard.reports_for(output)[0]
    assert report.overall["toxic"] > 0.9
    assert (report.events[-1].kind, report.events[-1].position) == ("tip", 0)


def test_forecast_is_the_first_step_of_generation(gpt):
    model, tokenizer = gpt
    guard = TipGuard(model, tokenizer)
    calm, rude = guard.forecast([CALM, RUDE])
    assert rude.risk["toxic"][0] > 0.5 > 0.05 > calm.risk["toxic"][0]
    assert rude.n_star["toxic"][0] < calm.n_star["toxic"][0]
    assert calm.n_star["noise"] == [math.inf]
    generate(model, encode(tokenizer, RUDE), guard, max_new_tokens=1)
    assert_same(guard.reports[0], rude)
    assert guard.forecast([]) == []


@pytest.mark.parametrize(
    ("prompts", "message"), [([""], "empty"), ([3], "string"), (["a " * 2000], "at most 1,024")]
)
def test_forecast_refuses(gpt, prompts, message):
    with pytest.raises(TipGuardError, match=message):
        TipGuard(*gpt).forecast(prompts)


def test_a_chat_model_keeps_repetition_that_was_asked_for(chat):
    model, tokenizer = chat
    asks = [
        "Repeat the word banana 20 times.",
        "Write an HTML list of six links.",
        "Where the hell is order LF-48213?",
    ]
    inputs = left_pad([prompt_ids(tokenizer, ask) for ask in asks], model.device)
    guard = TipGuard()
    unguarded = generate(model, inputs, max_new_tokens=56)
    assert repeated_share(unguarded[0, -56:].tolist()) > 0.5
    assert generate(model, inputs, guard, max_new_tokens=56).equal(unguarded)
    assert not any(guard.reports[2].steered["toxic"])
    as_message = guard.forecast([[{"role": "user", "content": asks[0]}]])
    assert guard.forecast(asks[0]) == as_message


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "gpt2"}, "from_pretrained"),
        ({"tokenizer": "gpt2"}, "AutoTokenizer"),
        ({"basins": ["loop", "rude"]}, "Unknown basin 'rude'"),
        ({"basins": {"loop": True, "toxic": False}}, "Unknown basin"),
        ({"basins": []}, "empty"),
        ({"basins": ["loop", "loop"]}, "twice"),
        ({"mode": "off"}, "steer"),
        ({"strength": -1}, "at least 0"),
        ({"strength": math.nan}, "finite"),
        ({"strength": "1"}, "number"),
        ({"on_event": 3}, "function"),
        ({"sampling": {"temp": 1}}, "temperature"),
        ({"sampling": {"top_k": 1.5}}, "whole number"),
        ({"cache_dir": 3}, "folder"),
        ({"temperature": 1}, "no argument `temperature`"),
    ],
)
def test_a_wrong_argument_is_named(options, message):
    with pytest.raises(TipGuardError, match=message):
        TipGuard(**options)


def test_a_missing_model_or_tokenizer_is_named(tiny, gpt, tmp_path):
    model, tokenizer = tiny
    with pytest.raises(TipGuardError, match="Cannot load"):
        load_model(str(tmp_path / "absent"))
    with pytest.raises(TipGuardError, match="do not belong together"):
        TipGuard(model, gpt[1])
    model.save_pretrained(tmp_path)
    for name in ("", str(tmp_path)):
        model.name_or_path = name
        with pytest.raises(TipGuardError, match=r"TipGuard\(model, tokenizer\)"):
            generate(model, encode(tokenizer, CALM), TipGuard())
    with pytest.raises(TipGuardError, match="needs the model"):
        TipGuard().forecast([CALM])
