"""The two fast paths, timed beside the plain methods in process CPU time."""

import math
import time
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np
from rich.progress import Progress

from tipguard.theory.spinglass import SpinGlass, overlap
from tipguard.theory.spins import Floats
from tipguard_eval.papers.flitz.study import Study
from tipguard_eval.similarity import pair_cosines, words
from tipguard_eval.timing.turns import in_turn


def _race(ours: Callable[[], Floats], plain: Callable[[], Floats]) -> tuple[dict[str, Any], Floats, Floats]:
    fast, slow = in_turn({"ours": ours, "plain": plain}, [0], time.process_time).values()
    seconds, plain_seconds = max(*fast.seconds, 1e-9), slow.seconds[0]
    times = {"seconds": seconds, "plain_seconds": plain_seconds, "speedup": plain_seconds / seconds}
    return times, fast.values[0], slow.values[0]


def time_similarities(study: Study, bar: Progress) -> dict[str, Any]:
    """The closed form against one `TfidfVectorizer` for each pair."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    pairs = [(reply.text, study.references[reply.profile]) for reply in study.replies]
    first, second = zip(*(pair for pair in pairs if any(map(words, pair))), strict=True)

    def plain() -> Floats:
        both = bar.track(list(zip(first, second, strict=True)), description="Timing scikit-learn")
        fitted = (TfidfVectorizer().fit_transform(pair) for pair in both)
        return np.array([(vectors @ vectors.T)[0, 1] for vectors in fitted])

    times, fast, slow = _race(lambda: pair_cosines(first, second), plain)
    return times | {"largest_difference": np.abs(fast - slow).max()}


def scipy_overlaps(glass: SpinGlass, betas: Floats, steps: int) -> Floats:
    """One cell's exact Gibbs chain, drawn one spin at a time by `scipy.stats.vonmises_fisher`."""
    from scipy.stats import uniform_direction, vonmises_fisher

    def draw(field: Floats) -> Any:
        radius, length = math.sqrt(len(field)), np.linalg.norm(field)
        if length == 0:
            return radius * uniform_direction.rvs(len(field), random_state=glass.random)
        return radius * vonmises_fisher.rvs(field / length, radius * length, random_state=glass.random)[0]

    human, ai = (beta * part for beta, part in zip(betas, np.hsplit(glass.couplings[0], 2), strict=True))
    human_texts, ai_texts = draw(np.zeros(glass.m)), draw(np.zeros(glass.m))
    overlaps = np.empty(steps)
    for step in range(steps):
        people = draw(human @ human_texts + ai @ ai_texts)
        human_texts, ai_texts = draw(people @ human), draw(people @ ai)
        overlaps[step] = human_texts @ ai_texts / glass.m
    return overlaps


def time_grid(sizes: Sequence[int], cells: Floats, steps: int, seed: int, bar: Progress) -> dict[str, Any]:
    """One replicate of the overlap grid, batched, against a scipy loop over its cells."""
    import scipy.stats  # noqa: F401  (its import is no part of either time)

    glass = SpinGlass(sizes, seed=seed)
    return _race(
        lambda: np.array([overlap(state) for state in islice(glass.gibbs(cells), steps)]),
        lambda: np.array(
            [scipy_overlaps(glass, betas, steps) for betas in bar.track(cells, description="Timing scipy")]
        ),
    )[0]
