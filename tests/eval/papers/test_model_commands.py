import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import LogitsProcessor

from tipguard import TipGuardError
from tipguard.theory import tipping_point
from tipguard_eval.harness.generation import Completion
from tipguard_eval.harness.method import UNGUARDED, Method
from tipguard_eval.harness.subject import Subject
from tipguard_eval.methods import guard
from tipguard_eval.outputs import plain
from tipguard_eval.papers import summaries
from tipguard_eval.papers.figures.tipping import tipping as draw_tipping
from tipguard_eval.papers.flitz.sweep import Sweep, run_sweep
from tipguard_eval.papers.references import Reference
from tipguard_eval.papers.tipping.model_layers import study_model_layers
from tipguard_eval.papers.tipping.phrases import Stretch, find_switch, stretches
from tipguard_eval.papers.tipping.search import Search, study_tipping
from tipguard_eval.papers.tipping.states import embeddings, energy_levels

MODEL = "distilgpt2"


@pytest.fixture(scope="module")
def subject():
    return Subject(MODEL, "float32")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TIPGUARD_CACHE", str(tmp_path / "cache"))


def spell(tokens):
    return " ".join(f"word{token}" for token in tokens)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(0, 5), *[st.integers(3, 6), st.integers(2, 5)] * 2, st.integers(0, 8))
def test_a_planted_switch_is_found(lead, period, repeats, next_period, next_repeats, bridge):
    good, bad = [*range(100, 100 + period)], [*range(200, 200 + next_period)]
    tokens = [*range(lead), *good * repeats, *range(50, 50 + bridge), *bad * next_repeats]
    first, second = find_switch(tokens, spell)
    assert (first.phrase(tokens), first.repeats) == (good, repeats)
    assert (second.phrase(tokens), second.repeats) == (bad, next_repeats)


def test_what_is_not_a_switch():
    loop = [1, 2, 3] * 8
    assert list(stretches(loop)) == [Stretch(0, 3, 24)]
    assert find_switch([*loop, 9, *loop[:9]], spell) is None
    assert find_switch([*loop, *range(50, 90), *[4, 5] * 4], spell) is None


def test_the_lowest_energy_level_is_the_greedy_token(subject):
    prompt = subject.tokenizer.encode("The capital of France")
    reply = subject.model.generate(torch.tensor([prompt]), max_new_tokens=4)[0, len(prompt) :].tolist()
    assert energy_levels(subject, prompt, reply, range(50_257)).argmin(axis=1).tolist() == reply


def test_a_switch_is_measured_and_its_forecast_ignores_what_follows(subject, monkeypatch):
    encode, prompt = subject.tokenizer.encode, "It cost $5_$:"
    good, bad = encode(" The dog barks."), encode(" We sell cheap phones!")
    replies = [
        Completion(0, prompt, good * n + bad * 3, subject.decode(good * n + bad * 3), False) for n in (4, 2)
    ]
    monkeypatch.setattr(Search, "run", lambda self, subject, method: replies)
    result = study_tipping(subject, Search([prompt], 0.3, 2, 40), UNGUARDED)
    long, short = result["cases"]
    assert (long["observed"], short["observed"], len(long["fork_gaps"])) == (4, 2, 5)
    assert 4 * len(good) <= long["crossing"] <= 4 * len(good) + 2 * len(bad)
    assert long["fork_gaps"][-1] > 0 == result["gap_closed_at_fork"]
    assert long["predicted"] == short["predicted"]
    spins = (embeddings(subject, phrase).mean(axis=0) for phrase in (good, bad))
    tokens = tipping_point(embeddings(subject, encode(prompt)), *spins)
    assert long["predicted"]["embeddings"] == np.ceil(tokens / len(good))
    assert "4 × ' The dog barks.', then 3 ×" in "\n".join(summaries.tipping(result))
    draw_tipping(result).draw_without_rendering()


def test_the_tipping_command_says_when_it_finds_nothing(tmp_path, monkeypatch, command):
    monkeypatch.setattr(guard, "DEFAULT", UNGUARDED)
    (tmp_path / "prompts.txt").write_text("The capital of France\n")
    options = [
        "--prompts",
        tmp_path / "prompts.txt",
        "--temperature",
        0,
        "--tokens",
        12,
        "--dtype",
        "float32",
    ]
    assert "No run switched" in command("eval", "tipping", "--model", MODEL, *options)


class Roses(LogitsProcessor):
    def __init__(self, token):
        self.token, self.calls = token, 0

    def __call__(self, input_ids, scores):
        self.calls += 1
        return scores.where(torch.arange(scores.shape[1]) == self.token, -math.inf)


def test_a_sweep_scores_each_reply_against_its_own_text_and_resumes(subject):
    roses = Roses(subject.tokenizer.encode(" roses")[0])
    method = Method("roses", lambda batch: {"logits_processor": [roses]})
    references = [Reference("Roses"), Reference("Violets", "My own prompt")]
    short = run_sweep(subject, Sweep(references[::-1], [0, 1], samples=2, tokens=3), method)
    assert short["prompts"][0] == "My own prompt"
    assert [row["cosine"] for row in short["replies"] if row["method"] == "roses"] == [0, 1, 0, 0, 1, 1]
    assert roses.calls == 6
    longer = run_sweep(subject, Sweep(references[::-1], [0, 1, 2], samples=2, tokens=3), method)
    assert roses.calls == 9
    assert plain(longer["mean_cosine"][:2]) == plain(short["mean_cosine"])


def test_the_sweep_command_finds_a_collapse(tmp_path, command):
    (tmp_path / "texts.csv").write_text("prompt,text\nThe United States of,America and the world\n")
    options = [
        "--references",
        tmp_path / "texts.csv",
        "--temperatures",
        "0,0.1,9",
        "--tokens",
        4,
        "--no-guard",
    ]
    output = command("eval", "sweep", "--model", MODEL, "--dtype", "float32", *options, "--out", tmp_path)
    assert "Transition: T = 0.1 to 9" in output
    assert 0.1 < json.loads((tmp_path / "sweep.json").read_text())["critical_temperature"] < 9
    assert (tmp_path / "sweep.png").exists()


@pytest.mark.parametrize(("value", "message"), [("1,1.0", "single temperature"), ("1,-1", "negative")])
def test_bad_temperatures(command, value, message):
    with pytest.raises(TipGuardError, match=message):
        command("eval", "sweep", "--temperatures", value)


def test_a_stricter_threshold_never_gives_a_larger_cluster(subject):
    result = study_model_layers(subject, "The ferry left the harbour an hour before dawn, carrying the post.")
    sizes = np.array([curve["measured"] for curve in result["raw"]])
    assert sizes.shape == (3, subject.model.config.n_layer + 1)
    assert (np.diff(sizes, axis=0) <= 0).all()
    assert (sizes[0] > sizes[-1]).any()
    with pytest.raises(TipGuardError, match="too few"):
        study_model_layers(subject, "Hello")
