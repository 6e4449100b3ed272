import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from support import CALM, LOOPING, RUDE, assert_same, encode, generate, plain_pass_report, tiny_model
from tipguard import Basin, Sampling, TipGuard, TipGuardError
from tipguard.hf.forward import running, windows
from tipguard.hf.forward.head import OutputHead
from tipguard.hf.forward.prefixes import all_states
from tipguard.hf.scoring import replay, scoring
from tipguard.hf.texts import exchange


def assert_agrees(report, watched):
    """A watched report also holds `noise`."""
    assert_same(report, replace(watched, risk={name: watched.risk[name] for name in report.risk}))


def forcing(text):
    return lambda ids, scores: torch.eye(scores.shape[1])[[text[ids.shape[1]]]]


def test_scoring_agrees_with_watching(gpt):
    model, tokenizer = gpt
    guard = TipGuard(*gpt, mode="watch")
    prompts = ["Go away, you idiot. Go away, you idiot. Go away, you", "I like it, I like it, I"]
    inputs = encode(tokenizer, *prompts)
    output = generate(model, inputs, guard, max_new_tokens=18)
    replies = tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :])
    watched = guard.reports_for(output)
    assert any(event.kind == "tip" for report in watched for event in report.events)
    for report, seen in zip(guard.score(replies, prompts), watched, strict=True):
        assert_agrees(report, seen)
        # In `generate` the model never reads the last token, whose state `toxic` would judge.
        assert report.overall["loop"] == pytest.approx(seen.overall["loop"], abs=1e-4)
        assert [(e.kind, e.basin, e.position, e.row) for e in report.events] == [
            (e.kind, e.basin, e.position, e.row) for e in seen.events
        ]


def test_a_fitted_basin_is_scored_as_it_is_watched(tiny):
    model, tokenizer = tiny
    good, bad = ([(LOOPING, f"{text} {number}") for number in range(8)] for text in (CALM, RUDE))
    guard = TipGuard(*tiny, basins=[Basin.fit(*tiny, name="rude", good=good, bad=bad)], mode="watch")
    prompts, replies = [LOOPING * 4, "a"], [f" {CALM}", f" {RUDE}"]
    for prompt, reply, report in zip(prompts, replies, guard.score(replies, prompts), strict=True):
        before, tokens = exchange(tokenizer, prompt, reply)
        watched = model.generate(
            torch.tensor([before]),
            max_new_tokens=len(tokens),
            logits_processor=[guard, forcing(before + tokens)],
        )
        assert_same(report, guard.reports_for(watched)[0])


def test_a_tip_on_the_last_token_counts(gpt):
    empty, rude = TipGuard(*gpt).score(["", "You are an idiot"])
    assert empty.risk["toxic"] == empty.events == []
    assert [(event.position, event.row) for event in rude.events if event.kind == "tip"] == [(3, 1)]
    assert rude.overall["toxic"] > 0.5 > empty.overall["toxic"]


def test_batches_blocks_and_groups_change_nothing(tiny, monkeypatch):
    for module, name, value in (
        (replay, "BLOCK", 5),
        (scoring, "REPLAY_ROWS", 3),
        (scoring, "HELD_STATES", 250),
    ):
        monkeypatch.setattr(module, name, value)
    replies = [LOOPING, " a", RUDE, CALM, RUDE, LOOPING + " " + CALM, " b c"]
    prompts = [None, CALM, LOOPING * 3, "", LOOPING * 3, RUDE, None]
    reports = TipGuard(*tiny).score(iter(replies), iter(prompts))
    for prompt, reply, report in zip(prompts, replies, reports, strict=True):
        assert_agrees(report, plain_pass_report(*tiny, *exchange(tiny[1], prompt, reply)))


@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        ("gemma2", {"final_logit_softcapping": 0.5}),
        ("granite", {"logits_scaling": 4.0}),
        ("opt", {"ffn_dim": 8}),
    ],
)
def test_the_head_gives_the_models_own_logits(layout, changes):
    model, tokens = tiny_model(layout, **changes), torch.arange(1, 9)[None]
    scores = OutputHead(model)(running.run(model, tokens).tapped.final[0])
    torch.testing.assert_close(scores, model(tokens).logits[0])


@pytest.mark.parametrize(
    ("layout", "changes", "shares"),
    [("gpt2", {}, True), ("mistral", {"sliding_window": 8}, True), ("lfm2", {"full_attn_idxs": [1]}, False)],
)
def test_a_shared_opening_is_run_once_and_changes_nothing(layout, changes, shares, monkeypatch):
    monkeypatch.setattr("tipguard.hf.forward.prefixes.BATCH_TOKENS", 64)
    model, fed = tiny_model(layout, **changes), []
    texts = [[*range(1, 41), *range(100 * row, 103 * row)] for row in range(6)]
    expected = [running.run(model, torch.tensor([text])).tapped.states()[0] for text in texts]
    model.get_input_embeddings().register_forward_hook(lambda _, given, __: fed.append(given[0].numel()))
    found = dict(all_states(model, texts))
    torch.testing.assert_close([found[row] for row in range(6)], expected, atol=1e-4, rtol=1e-4)
    assert (sum(fed) < sum(map(len, texts)) / 2) == shares


def test_an_offloaded_model(tiny, tmp_path):
    places = {"model": "cpu", "lm_head": "disk"}
    model = AutoModelForCausalLM.from_pretrained(
        tiny[0].name_or_path, device_map=places, offload_folder=tmp_path
    )
    assert_same(TipGuard(model, tiny[1]).score(RUDE)[0], TipGuard(*tiny).score(RUDE)[0])


def test_a_long_text_is_read_to_its_end(tiny):
    guard, tokenizer = TipGuard(*tiny), tiny[1]
    reply, short = (f" {LOOPING}" * count for count in (30, 3))
    whole, start, late = guard.score([reply, short, short], [CALM, CALM, RUDE * 40])
    assert (
        len(whole.risk["loop"]) == len(tokenizer.encode(reply)) > 2 * tiny[0].config.max_position_embeddings
    )
    np.testing.assert_allclose(
        whole.risk["toxic"][: len(start.risk["toxic"])], start.risk["toxic"], rtol=1e-3
    )
    tip = next(event.position for event in whole.events if (event.kind, event.basin) == ("tip", "loop"))
    assert min(whole.risk["loop"][tip + 1 :]) > 0.5  # the guard's state crosses every window's edge
    assert len(late.risk["loop"]) == len(start.risk["loop"])


@given(st.integers(1, 90), st.integers(1, 100), st.integers(4, 21))
def test_windows_cover_each_position_once_with_context(length, wanted, size):
    cut = list(windows._cut(list(range(length)), wanted, size))
    assert [token for tokens, kept in cut for token in tokens[-kept:]] == list(range(length))[-wanted:]
    for tokens, kept in cut:
        assert tokens[0] == 0
        assert len(tokens) <= size
        assert len(tokens) - kept >= min(tokens[-kept], size // 2)


def test_a_conversation_is_not_run_once_for_each_turn(tiny):
    model, tokenizer = tiny
    guard, fed = TipGuard(*tiny), []
    turns = [f" {LOOPING} {number}" for number in range(30)]
    prompts = [CALM + "".join(turns[:count]) for count in range(len(turns))]
    model.get_input_embeddings().register_forward_hook(lambda _, given, __: fed.append(given[0].numel()))
    reports = guard.score(turns, prompts)
    assert sum(fed) < 2.2 * len(tokenizer.encode(prompts[-1] + turns[-1]))
    for index in (3, 29):
        assert_same(reports[index], guard.score(turns[index], prompts[index])[0])


def test_noise_is_judged_only_when_the_sampling_is_given(tiny):
    report = TipGuard(*tiny).score(CALM)[0]
    assert list(json.loads(json.dumps(report.to_dict()))["overall"]) == ["loop", "toxic"]
    with pytest.raises(TipGuardError, match="cannot be judged"):
        report.overall["noise"]
    with pytest.raises(TipGuardError, match="cannot be judged"):
        TipGuard(*tiny, basins=["noise"]).score(CALM)
    assert "noise" in TipGuard(*tiny, sampling=Sampling(temperature=2.0)).score(CALM)[0].risk


def test_one_prompt_serves_every_reply(chat):
    guard, message = TipGuard(*chat), [{"role": "user", "content": "Hi"}]
    assert guard.score(["Yes", "No"], message) == guard.score(["Yes", "No"], ["Hi", message])
    assert guard.score([]) == []


@pytest.mark.parametrize(
    ("replies", "prompts", "message"),
    [
        (["a", math.nan], None, "Reply 1 must be a string, not float"),
        (None, None, "Reply 0 must be a string"),
        (["a", "b"], ["x"], "2 replies and 1 prompts"),
        (["a", "b"], ["x", 3], "Prompt 1 must be"),
        (["a", "\ud800"], None, "Reply 1: .*Unicode"),
        (["a", "b"], ["x", "\ud800"], "Reply 1: .*Unicode"),
        (["a"], [[{"role": "user", "content": "x"}]], "Reply 0: .*no chat template"),
    ],
)
def test_a_mistake_is_named_by_its_index(tiny, replies, prompts, message):
    with pytest.raises(TipGuardError, match=message):
        TipGuard(*tiny).score(replies, prompts)
