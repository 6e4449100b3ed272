"""How well a signal foretells a tip. An onset is the index of the token at which a reply tips, or inf."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from tipguard.theory.spins import Floats
from tipguard_eval.measures.intervals import Estimate, bootstrap, mean, share

BINS = 10
FALSE_ALARMS = 0.05
# Risk looks this many tokens ahead, so an alarm any earlier than that before the onset is a false one.
HORIZON = 20


def concordance(forecasts: ArrayLike, onsets: ArrayLike, lengths: ArrayLike, clusters: ArrayLike) -> Estimate:
    """Harrell's C: of the pairs where one row is known to tip first, the share that are forecast so.

    A row that never tips is censored at its length. Equal forecasts count a half.
    """
    forecast, onset = np.asarray(forecasts, dtype=float), np.asarray(onsets, dtype=float)
    sound_for = np.minimum(onset, np.asarray(lengths))
    comparable = (onset[:, None] < sound_for).astype(float)
    right = comparable * ((forecast[:, None] < forecast) + 0.5 * (forecast[:, None] == forecast))
    return bootstrap(
        lambda weights: ((weights @ right) * weights).sum(1) / ((weights @ comparable) * weights).sum(1),
        clusters,
    )


def calibration_error(risks: ArrayLike, tipped: ArrayLike, clusters: ArrayLike) -> Estimate:
    """The mean gap between risk and outcome, over ten bins of equal width weighted by their rows."""
    risk = np.asarray(risks, dtype=float)
    bins = np.eye(BINS)[np.clip((risk * BINS).astype(int), 0, BINS - 1)]
    gaps = bins * (risk - np.asarray(tipped))[:, None]
    return bootstrap(lambda weights: np.abs(weights @ gaps).sum(1) / weights.sum(1), clusters)


def onset_errors(n_star: Floats, onsets: Floats, limit: int, clusters: ArrayLike) -> dict[str, Estimate]:
    """On rows that tip, the mean error in tokens of n*, capped at `limit`, and of the best constant."""
    tips = np.isfinite(onsets)
    observed, groups = onsets[tips], np.asarray(clusters)[tips]
    constant = np.median(observed) if tips.any() else np.nan
    return {
        "error": mean(np.abs(np.clip(n_star[tips], 0, limit) - observed), groups),
        "constant_error": mean(np.abs(constant - observed), groups),
    }


def warning_lead(
    signals: Sequence[Sequence[float]], onsets: Floats, clusters: ArrayLike
) -> dict[str, Estimate]:
    """With the alarm set so that at most 5% of replies raise a false one: the share of tips that are
    warned of before their token is chosen, and the mean lead in tokens, a missed tip counting 0.
    """
    quiet_until = [
        len(signal) if np.isinf(onset) else max(0, int(onset) - HORIZON)
        for signal, onset in zip(signals, onsets, strict=True)
    ]
    peaks = [max(signal[:end]) for signal, end in zip(signals, quiet_until, strict=True) if end]
    if not peaks:
        return {"warned": Estimate(np.nan), "lead": Estimate(np.nan)}
    threshold = np.quantile(peaks, 1 - FALSE_ALARMS, method="inverted_cdf")
    tips = np.flatnonzero(np.isfinite(onsets)).tolist()
    alarms = [
        np.flatnonzero(np.asarray(signals[row][quiet_until[row] : int(onsets[row]) + 1]) > threshold)
        for row in tips
    ]
    leads = [
        onsets[row] - quiet_until[row] - steps[0] if len(steps) else 0
        for row, steps in zip(tips, alarms, strict=True)
    ]
    groups = np.asarray(clusters)[tips]
    return {"warned": share([len(steps) > 0 for steps in alarms], groups), "lead": mean(leads, groups)}
