"""Eq. 1 of Johnson and Huo (arXiv:2508.01097): how many good tokens come before the tip."""

import math
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tipguard.errors import TipGuardError
from tipguard.theory.spins import Floats, as_coupling, as_spins


def tipping_ratio[Array: Any](xp: ModuleType, gap: Array, log_weight: Array, drift: Array) -> Array:
    """Eq. 1 before rounding, for `xp` either numpy or torch. The arguments broadcast.

    Args:
        gap: N·(S_B − S_D), the good spin's lead in the context N that S_B attends to.
        log_weight: ln Σ_P exp(S_P·S_B) − S_B·S_B, that context's weight in units of one good token.
        drift: S_B·(S_D − S_B), the lead that each further good token takes away.

    Returns:
        The ratio where both parts are positive. Otherwise 0 if the bad spin wins after one good
        token, and infinity if it never does.
    """
    log_gap, log_drift = (xp.log(xp.abs(xp.where(part == 0, 1.0, part))) for part in (gap, drift))
    ratio = xp.where(gap == 0, 0.0, xp.exp(log_gap + log_weight - log_drift))
    # With both parts negative, one good token must outweigh the context's whole deficit.
    never = (gap >= 0) | ((drift < 0) & (ratio <= 1))
    result: Array = xp.where(drift > 0, xp.where(gap > 0, ratio, 0.0), xp.where(never, math.inf, 0 * gap))
    return result


def unrounded_tipping_point(
    prompt: ArrayLike,
    good: ArrayLike,
    bad: ArrayLike,
    *,
    w_q: ArrayLike | None = None,
    w_k: ArrayLike | None = None,
) -> float:
    """Eq. 1 before rounding, for the earliest rival. Arguments as for `tipping_point`."""
    spins = as_spins(prompt, "prompt")
    goods, rivals = as_spins(good, "good", spins.shape[1]), as_spins(bad, "bad", spins.shape[1])
    if len(goods) != 1:
        raise TipGuardError(f"`good` must be one spin, not {len(goods)}.")
    good_spin = goods[0]
    query = good_spin if w_q is None and w_k is None else good_spin @ as_coupling(w_q, w_k, len(good_spin))
    interactions = spins @ query
    log_total = np.logaddexp.reduce(interactions)
    context = np.exp(interactions - log_total) @ spins
    lead = good_spin - rivals
    with np.errstate(over="ignore"):
        ratios = tipping_ratio(np, lead @ context, log_total - query @ good_spin, -lead @ good_spin)
    return float(ratios.min())


def tipping_point(
    prompt: ArrayLike,
    good: ArrayLike,
    bad: ArrayLike,
    *,
    w_q: ArrayLike | None = None,
    w_k: ArrayLike | None = None,
) -> float:
    """The count of good tokens that the basic attention head emits before it tips, or `math.inf`.

    Like Eq. 1, this takes the first token of the reply to be the good one, so the count is at least 1.
    A tie goes to the good token.

    Args:
        prompt: the prompt's spins, `(count, size)`.
        good: the good spin S_B, `(size,)`.
        bad: the bad spin S_D, `(size,)`, or several rivals, `(rivals, size)`.
        w_q, w_k: the head's query and key matrices, `(rank, size)`. They change only Eq. 1's exponents.

    >>> tipping_point([[0.383, -0.321, 0]], good=[0.82, 0, 0], bad=[0.866, 0.5, 0])
    3
    """
    ratio = unrounded_tipping_point(prompt, good, bad, w_q=w_q, w_k=w_k)
    return math.floor(ratio) + 1 if math.isfinite(ratio) else math.inf


def tipping_map(prompt_good: Floats, prompt_bad: Floats, good: Floats, bad: Floats) -> Floats:
    """Fig. 3b: n* for a one-spin prompt, from S_P·S_B and S_P·S_D. It is 0 where the bad spin comes first."""
    gap = prompt_good - prompt_bad
    with np.errstate(over="ignore"):
        ratio = tipping_ratio(np, gap, prompt_good - good @ good, np.asarray(good @ (bad - good)))
    return np.where(gap < 0, 0, np.floor(ratio) + 1)
