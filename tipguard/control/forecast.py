"""Risk and n*, from contexts and evidence. Leading dimensions are kept, and may end in one for the basins."""

import numpy as np
from scipy.special import expit

from tipguard.basins.spins import SpinSpace
from tipguard.basins.tips import Figures
from tipguard.control.step import BAD, GOOD, MEMORY, lean
from tipguard.theory.tipping import tipping_ratio

HORIZON = 20  # tokens that risk looks ahead
FARTHEST_TIP = 1000  # tokens; a later n* means that no tip is ahead
_AT_REST = np.array([[1 / (1 - MEMORY), 0]] * 2)


def features(*columns: Figures) -> Figures:
    """A constant 1, then the given columns, along the last dimension."""
    return np.concatenate([np.ones_like(columns[0][..., :1]), *columns], -1)


def risk_features(context: Figures, evidence: Figures) -> Figures:
    return features(lean(context, BAD)[..., None], evidence)


def coming_risk(weights: Figures, context: Figures, evidence: Figures) -> Figures:
    """The probability that a reply, left alone, enters the basin within HORIZON tokens."""
    chance: Figures = expit((risk_features(context, evidence) * weights).sum(-1))
    return chance


def _eq_1(spins: SpinSpace, context: Figures, evidence: Figures) -> Figures:
    """The context gives the numerator. The evidence sets the drift, which in the paper is a constant."""
    drift = np.exp(features(evidence) @ spins.drift_weights.numpy(force=True))
    gap = float(spins.origin) - lean(context, GOOD)
    return tipping_ratio(np, gap, np.log(context[..., GOOD, 0]), drift)


def n_star(spins: SpinSpace, context: Figures, evidence: Figures) -> Figures:
    """Eq. 1, unrounded: the tokens left until the tip."""
    tokens = _eq_1(spins, context, evidence)
    return np.where(tokens > FARTHEST_TIP, np.inf, tokens)


def nearness(spins: SpinSpace, context: Figures, evidence: Figures) -> float:
    """How many times sooner one step's n* is than that of a context at rest, whose every spin is 0.

    A chat model's n* is seldom short, since it seldom tips, and yet it falls before each tip.
    """
    contexts, found = np.stack([_AT_REST, context]), np.stack([0 * evidence, evidence])
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.divide(*_eq_1(spins, contexts, found))))
