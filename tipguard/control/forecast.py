"""Risk and n* of one basin, from its context and evidence. Any leading dimensions are kept."""

import math

import torch
from torch import Tensor

from tipguard.basins.arrays import Array, operations_for
from tipguard.basins.base import TIPPED, SpinSpace
from tipguard.control.context import BAD, GOOD, lean
from tipguard.theory.tipping import tipping_ratio

HORIZON = 20  # tokens that risk looks ahead
FARTHEST_TIP = 1000  # tokens; a later n* means that no tip is ahead


def features(*columns: Tensor) -> Tensor:
    """A constant 1, then the given columns, along the last dimension."""
    return torch.cat([torch.ones_like(columns[0][..., :1]), *columns], -1)


def risk_features(context: Tensor, evidence: Tensor) -> Tensor:
    return features(lean(context, BAD)[..., None], evidence)


def risk(weights: Array, context: Array, evidence: Array, depth: Array) -> Array:
    """The probability that the reply, left alone, is in the basin now or within HORIZON tokens.

    `weights` are those of `risk_features`, for one basin or for each along the last leading dimension.
    """
    xp = operations_for(depth)
    log_odds = weights[..., 0] + lean(context, BAD) * weights[..., 1] + xp.total(evidence * weights[..., 2:])
    return depth + (1 - depth) * xp.sigmoid(log_odds)


def n_star(spins: SpinSpace, context: Tensor, evidence: Tensor, depth: Tensor) -> Tensor:
    """Eq. 1, unrounded: the tokens left until the tip.

    The context gives the numerator. The step's evidence sets the drift, which in the paper is a constant.
    """
    drift = (features(evidence) * spins.drift_weights).sum(-1).exp()
    tokens = tipping_ratio(torch, spins.origin - lean(context, GOOD), context[..., GOOD, 0].log(), drift)
    return tokens.masked_fill(tokens > FARTHEST_TIP, math.inf).masked_fill(depth >= TIPPED, 0)
