"""Risk and n* of one basin, from its context and evidence. Any leading dimensions are kept."""

import math

import torch
from torch import Tensor

from tipguard.basins.base import TIPPED, SpinSpace
from tipguard.control.context import BAD, GOOD, lean
from tipguard.theory.tipping import tipping_ratio

HORIZON = 20  # tokens that risk looks ahead
FARTHEST_TIP = 1000  # tokens; a later n* means that no tip is ahead


def features(context: Tensor, evidence: Tensor, query: int) -> Tensor:
    """[1, lean, *evidence]. The evidence acts on the context like an external field."""
    spin = lean(context, query)[..., None]
    return torch.cat([torch.ones_like(spin), spin, evidence], -1)


def risk(spins: SpinSpace, context: Tensor, evidence: Tensor, depth: Tensor) -> Tensor:
    """The probability that the reply, left alone, is in the basin now or within HORIZON tokens."""
    ahead = (features(context, evidence, BAD) * spins.risk_weights).sum(-1).sigmoid()
    return depth + (1 - depth) * ahead


def n_star(spins: SpinSpace, context: Tensor, evidence: Tensor, depth: Tensor) -> Tensor:
    """Eq. 1, unrounded: the tokens left until the tip. The spin space is scaled so that the drift is 1."""
    gap = (features(context, evidence, GOOD) * spins.gap_weights).sum(-1)
    tokens = tipping_ratio(torch, gap, context[..., GOOD, 0].log(), torch.ones_like(gap))
    return tokens.masked_fill(tokens > FARTHEST_TIP, math.inf).masked_fill(depth >= TIPPED, 0)
