"""Estimates with 95% intervals from a bootstrap over prompts, since one prompt's samples are alike."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import binomtest

from tipguard.theory.spins import Floats

RESAMPLES = 1000


@dataclass(frozen=True)
class Estimate:
    """A figure, the ends of its 95% interval, and the number of rows behind it. NaN where there is none."""

    value: float
    low: float = np.nan
    high: float = np.nan
    rows: int = 0


def bootstrap(statistic: Callable[[Floats], Any], clusters: ArrayLike) -> Estimate:
    """`statistic` maps (resamples, rows) weights, which count how often each row is drawn, to its values."""
    names, members = np.unique(np.asarray(clusters), return_inverse=True)
    if not len(names):
        return Estimate(np.nan)
    draws = np.random.default_rng(0).multinomial(len(names), np.full(len(names), 1 / len(names)), RESAMPLES)
    weights = np.vstack([np.ones(len(names)), draws])[:, members]
    with np.errstate(divide="ignore", invalid="ignore"):
        values = np.asarray(statistic(weights))
    defined = values[1:][np.isfinite(values[1:])]
    low, high = np.quantile(defined, [0.025, 0.975]) if len(defined) and len(names) > 1 else (np.nan, np.nan)
    return Estimate(float(values[0]), float(low), float(high), len(members))


def ratio(tops: ArrayLike, bottoms: ArrayLike, clusters: ArrayLike) -> Estimate:
    """The sum of `tops` over the sum of `bottoms`, resampled in pairs."""
    top, bottom = np.asarray(tops, dtype=float), np.asarray(bottoms, dtype=float)
    return bootstrap(lambda weights: (weights @ top) / (weights @ bottom), clusters)


def mean(values: ArrayLike, clusters: ArrayLike) -> Estimate:
    return ratio(values, np.ones(np.shape(values)), clusters)


def share(flags: ArrayLike, clusters: ArrayLike) -> Estimate:
    """The share of true flags. At 0 or 1 the bootstrap shows no doubt, so Wilson's interval stands in."""
    estimate = mean(flags, clusters)
    if estimate.value not in (0, 1):
        return estimate
    count = len(np.unique(np.asarray(clusters)))
    low, high = binomtest(int(estimate.value) * count, count).proportion_ci(method="wilson")
    return Estimate(estimate.value, float(low), float(high), estimate.rows)


def perplexity(surprises: ArrayLike, counts: ArrayLike, clusters: ArrayLike) -> Estimate:
    """Pooled over all tokens, from each reply's summed surprise in nats and its count of tokens."""
    nats = ratio(surprises, counts, clusters)
    value, low, high = np.exp([nats.value, nats.low, nats.high]).tolist()
    return Estimate(value, low, high, nats.rows)
