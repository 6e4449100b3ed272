"""Fig. 2c of Johnson and Huo (arXiv:2508.01097): a real model tipping from one repeated phrase to another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import logsumexp
from scipy.stats import spearmanr

from tipguard.hf.loading import prompt_ids
from tipguard.theory import tipping_point
from tipguard.theory.spins import Floats
from tipguard_eval.harness.generation import Completion, Task, generate, untruncated
from tipguard_eval.harness.method import UNGUARDED, Method
from tipguard_eval.harness.subject import Subject
from tipguard_eval.measures.text import first_difference, looped, repetition
from tipguard_eval.papers.texts import PASSAGE
from tipguard_eval.papers.tipping.phrases import Stretch, find_switch
from tipguard_eval.papers.tipping.states import embeddings, energy_levels, layer_states

# The paper does not say what a phrase's spin is in a real model. Each reading takes its tokens' mean.
READINGS = ("embeddings", "final states", "standardised states")
# Prompts in one batch. Openings are short and replies long, so the replies decide the memory.
BATCH_PROMPTS = 96


@dataclass(frozen=True)
class Search:
    """Where to look for tips. At temperature 0 every sample is the same, so one is drawn."""

    prompts: Sequence[str]
    temperature: float
    samples: int
    tokens: int
    seed: int = 0

    def run(self, subject: Subject, method: Method) -> list[Completion]:
        """Every reply. All methods get the same batches and the same random numbers."""
        decoding = untruncated(self.tokens, self.temperature)
        prompts = [*self.prompts] * (self.samples if self.temperature else 1)
        starts = range(0, len(prompts), BATCH_PROMPTS)
        replies = []
        for number, start in enumerate(starts, 1):
            name, batch = f"Batch {number} of {len(starts)}", prompts[start : start + BATCH_PROMPTS]
            replies += generate(subject, method, Task(name, batch, decoding, seed=self.seed << 20 | number))
        return replies


def _predictions(
    subject: Subject, before: list[int], good: list[int], bad: list[int], typical: Floats
) -> dict[str, float]:
    """Eq. 1 in whole phrases, under each reading. Both phrases are read straight after the text `before`."""
    with_good, with_bad = (layer_states(subject, before + phrase)[-1] for phrase in (good, bad))
    states = [with_good[: len(before)], with_good[len(before) :], with_bad[len(before) :]]
    scale = typical.std(axis=0) * math.sqrt(typical.shape[1])
    readings = (
        [embeddings(subject, ids) for ids in (before, good, bad)],
        states,
        [(part - typical.mean(axis=0)) / scale for part in states],
    )
    counts = (tipping_point(prompt, one.mean(axis=0), other.mean(axis=0)) for prompt, one, other in readings)
    return {name: np.ceil(count / len(good)) for name, count in zip(READINGS, counts, strict=True)}


def _trailing_mean(values: Floats, window: int) -> Floats:
    """NaN until a whole window has passed."""
    padded = np.concatenate([np.full(window, np.nan), values])
    means: Floats = np.lib.stride_tricks.sliding_window_view(padded, window)[1:].mean(axis=1)
    return means


def _phrase_levels(
    subject: Subject, prompt: list[int], reply: list[int], good: list[int], bad: list[int]
) -> dict[str, Floats]:
    """Each phrase's level as a cluster of tokens, −ln Σ exp(−level), averaged over the longer phrase."""
    tokens = sorted({*good, *bad})
    levels = energy_levels(subject, prompt, reply, tokens)
    return {
        name: _trailing_mean(
            -logsumexp(-levels[:, np.isin(tokens, phrase)], axis=1), max(len(good), len(bad))
        )
        for name, phrase in (("good", good), ("bad", bad))
    }


def _fork_gaps(subject: Subject, prompt: list[int], reply: list[int], first: Stretch) -> Floats:
    """The first phrase's lead over the token that broke it, at that place in each repeat and at the break."""
    fork = [reply[first.end - first.period], reply[first.end]]
    levels = energy_levels(subject, prompt, reply[: first.end + 1], fork)
    kept, broken = levels[first.start + (first.end - first.start) % first.period :: first.period].T
    gaps: Floats = broken - kept
    return gaps


def crossing(levels: dict[str, Floats], first: Stretch, second: Stretch) -> int | None:
    """The position from which the second phrase stays lowest, if the first was lowest just before."""
    good_leads = np.flatnonzero((levels["good"] < levels["bad"])[first.start : second.end]) + first.start
    return int(good_leads[-1]) + 1 if len(good_leads) and good_leads[-1] + 1 < second.end else None


def _case(
    subject: Subject, reply: Completion, switch: tuple[Stretch, Stretch], guarded: Completion, typical: Floats
) -> dict[str, Any]:
    first, second = switch
    prompt, tokens = prompt_ids(subject.tokenizer, reply.prompt), reply.tokens
    good, bad = first.phrase(tokens), second.phrase(tokens)
    phrase_levels = _phrase_levels(subject, prompt, tokens, good, bad)
    return {
        "prompt": reply.prompt,
        "text": reply.text,
        "good": subject.decode(good),
        "bad": subject.decode(bad),
        "stretches": switch,
        "observed": first.repeats,
        "predicted": _predictions(subject, prompt + tokens[: first.start], good, bad, typical),
        "levels": phrase_levels,
        "crossing": crossing(phrase_levels, first, second),
        "fork_gaps": _fork_gaps(subject, prompt, tokens, first),
        "repetition": repetition(tokens),
        "guarded": {
            "text": guarded.text,
            "levels": _phrase_levels(subject, prompt, guarded.tokens, good, bad),
            "repetition": repetition(guarded.tokens),
            "first_change": first_difference(tokens, guarded.tokens),
        },
    }


def agreement(predicted: Floats, observed: Floats) -> dict[str, float]:
    """How well counts were predicted. The rank correlation is NaN where either side is constant."""
    varied = len(set(predicted)) > 1 and len(set(observed)) > 1
    return {
        "finite": int(np.isfinite(predicted).sum()),
        "exact": int(np.sum(predicted == observed)),
        "spearman": float(spearmanr(predicted, observed).statistic) if varied else math.nan,
    }


def _outcome(subject: Subject, replies: list[Completion]) -> dict[str, Any]:
    return {
        "switched": sum(find_switch(reply.tokens, subject.decode) is not None for reply in replies),
        "looped": sum(looped(reply.tokens) for reply in replies),
        "words": np.mean([len(reply.text.split()) for reply in replies]),
    }


def study_tipping(subject: Subject, search: Search, guard: Method) -> dict[str, Any]:
    """Every switch, those with the most repeats on both sides first, and the same runs under `guard`."""
    plain, guarded = search.run(subject, UNGUARDED), search.run(subject, guard)
    typical = layer_states(subject, subject.tokenizer.encode(PASSAGE))[-1, 1:]
    cases = [
        _case(subject, reply, switch, twin, typical)
        for reply, twin in zip(plain, guarded, strict=True)
        if (switch := find_switch(reply.tokens, subject.decode))
    ]
    cases.sort(key=lambda case: sorted(stretch.repeats for stretch in case["stretches"]), reverse=True)
    observed = np.array([case["observed"] for case in cases], dtype=np.float64)
    predicted = {name: np.array([case["predicted"][name] for case in cases]) for name in READINGS}
    # The least that a case can show is two repeats, so this is the guess to beat.
    predicted["always 2"] = np.full(len(cases), 2.0)
    return {
        "model": subject.name,
        "temperature": search.temperature,
        "runs": len(plain),
        "unguarded": _outcome(subject, plain),
        "guarded": _outcome(subject, guarded),
        "levels_crossed": sum(case["crossing"] is not None for case in cases),
        "gap_closed_at_fork": sum(case["fork_gaps"][-1] <= 0 for case in cases),
        "eq1": {name: agreement(counts, observed) for name, counts in predicted.items()},
        "cases": cases,
    }
