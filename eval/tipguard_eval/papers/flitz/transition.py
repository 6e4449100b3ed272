"""Where similarity to human text collapses as the temperature rises (Figs. 2C–D and 4 of the Flitz paper)."""

import math
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.stats import wasserstein_distance

from tipguard.errors import TipGuardError
from tipguard.theory.diagnostics import density
from tipguard.theory.spins import Floats, require_within
from tipguard_eval.papers.flitz.study import Flitz

RESAMPLES = 500
MAX_TEMPERATURES = 200


def require_temperatures(temperatures: Collection[float]) -> None:
    """Raise unless there are enough distinct temperatures to hold a transition."""
    if len(set(temperatures)) < 2:
        raise TipGuardError("There is a single temperature, and a transition lies between two. Add more.")
    require_within("The number of temperatures", len(set(temperatures)), 2, MAX_TEMPERATURES)


def consecutive_distances(groups: Sequence[Floats]) -> Floats:
    """Eq. 4 with p = 1, between each temperature's scores and the next one's."""
    return np.array([wasserstein_distance(colder, hotter) for colder, hotter in pairwise(groups)])


def cold_level(means: Floats) -> float:
    """The mean similarity over the coldest quarter of the temperatures."""
    return float(means[: max(1, len(means) // 4)].mean())


def critical_temperature(temperatures: Floats, means: Floats) -> float:
    """Where similarity falls to half its cold level and stays below, or `math.inf` if it does not."""
    half = cold_level(means) / 2
    last = int(np.flatnonzero(means >= half)[-1])
    if last == len(means) - 1:
        return math.inf
    return float(np.interp(half, means[[last + 1, last]], temperatures[[last + 1, last]]))


def interval(draws: Any) -> Floats:
    """The central 95% of resampled values, along the first axis. Infinite values keep their rank."""
    return np.quantile(draws, [0.025, 0.975], axis=0, method="inverted_cdf").T


class _Scores:
    """The cosines at each temperature, with the profile and the sample that each came from."""

    def __init__(self, replies: Sequence[Flitz], cosines: Floats) -> None:
        self.temperatures, level = np.unique([reply.temperature for reply in replies], return_inverse=True)
        names, profiles = np.unique([reply.profile for reply in replies], return_inverse=True)
        samples = np.array([reply.sample for reply in replies])
        rows = [level == index for index in range(len(self.temperatures))]
        self.profile_count = len(names)
        self.cosines = [cosines[row] for row in rows]
        self.profiles = [profiles[row] for row in rows]
        self.samples = [np.unique(samples[row], return_inverse=True)[1] for row in rows]

    def sample_means(self, weights: Floats) -> list[Floats]:
        """At each temperature, each sample's mean over the profiles, weighted by `weights`."""
        means = []
        for cosines, profiles, samples in zip(self.cosines, self.profiles, self.samples, strict=True):
            # A temperature that holds none of the drawn profiles keeps its own.
            weight = weights[profiles] if weights[profiles].any() else np.ones(len(profiles))
            totals, counts = np.bincount(samples, weight * cosines), np.bincount(samples, weight)
            means.append(totals[counts > 0] / counts[counts > 0])
        return means


def _curves(temperatures: Floats, groups: list[Floats]) -> dict[str, Any]:
    steps = consecutive_distances(groups)
    return {
        "wasserstein_consecutive": steps,
        "wasserstein_to_baseline": np.array([wasserstein_distance(groups[0], group) for group in groups]),
        "transition": temperatures[steps.argmax() :][:2],
    }


def _bootstrap(scores: _Scores, observed: int, seed: int) -> dict[str, Any]:
    """Resample the profiles, and the samples at each temperature."""
    random, count, temperatures = np.random.default_rng(seed), scores.profile_count, scores.temperatures
    distances, means = [], []
    for weights in random.multinomial(count, np.full(count, 1 / count), RESAMPLES).astype(np.float64):
        groups = [random.choice(group, len(group)) for group in scores.sample_means(weights)]
        distances.append(consecutive_distances(groups))
        means.append(np.array([group.mean() for group in groups]))
    largest = np.argmax(distances, axis=1)
    low, high = interval(largest).astype(int)
    return {
        "resamples": RESAMPLES,
        "same_transition": np.mean(largest == observed),
        # Pure noise often gives one pair a majority, so the interval must end at the neighbouring pairs.
        "settled": count > 1 and observed - 1 <= low and high <= observed + 1,
        "transition": temperatures[[low, high + 1]],
        "critical_temperature": interval([critical_temperature(temperatures, mean) for mean in means]),
        "mean_cosine": interval(means),
        "wasserstein_consecutive": interval(distances),
    }


def analyse_transition(replies: Sequence[Flitz], cosines: Floats, seed: int = 0) -> dict[str, Any]:
    """The curves, the transition and its 95% intervals, from each reply's cosine to its human text.

    As the authors did, distances are taken between per-sample means. `all_pairs` has them between single
    scores.
    """
    require_temperatures([reply.temperature for reply in replies])
    scores = _Scores(replies, cosines)
    means = np.array([group.mean() for group in scores.cosines])
    curves = _curves(scores.temperatures, scores.sample_means(np.ones(scores.profile_count)))
    grid = np.linspace(0, min(1, cosines.max() + 0.05), 200)
    return {
        "temperatures": scores.temperatures,
        "mean_cosine": means,
        **curves,
        "critical_temperature": critical_temperature(scores.temperatures, means),
        "bootstrap": _bootstrap(scores, int(curves["wasserstein_consecutive"].argmax()), seed),
        "all_pairs": _curves(scores.temperatures, scores.cosines),
        "kde": {"cosine": grid, "density": [density(group, grid) for group in scores.cosines]},
    }
