"""The two interventions. They take float32 scores. Rows that they do not act on keep theirs bit for bit."""

from functools import partial

import torch
from torch import Tensor

from tipguard.basins.arrays import Array, operations_for
from tipguard.basins.base import Annealing, Cooling, View
from tipguard.control.memory import blank_like

REACH = 6.0  # nats under the best token, after temperature, within which a token may well be chosen
FARTHEST_GAP = 100.0  # nats; stands in for the infinite gap of a masked token


def gap_is_narrow(advice: Cooling, view: View) -> Array:
    """Whether, for each row, a token to be cooled has a real chance of being chosen."""
    xp = operations_for(view.top)
    narrow = xp.largest(xp.pick(view.probs, advice.tokens) * (advice.penalty > 0)) >= view.reach
    return narrow if advice.tilt is None else narrow | (advice.tilt.amounts[:, 0] > 0)


def _gaps(scores: Tensor) -> Tensor:
    gaps = torch.sub(scores.amax(1, keepdim=True), scores, out=blank_like(scores))
    return gaps.nan_to_num_(FARTHEST_GAP, FARTHEST_GAP)


def cool(cooled: Tensor, advice: list[Cooling], rows: Array, temperature: float, tilting: bool) -> Tensor:
    """Gap cooling, in place: lower each bad token of `rows` by the largest penalty that a basin asks for."""
    xp = operations_for(rows)
    like = partial(torch.as_tensor, dtype=cooled.dtype, device=cooled.device)
    # The engine divides by its temperature afterwards, which must not melt the penalty away.
    scale = (rows * max(temperature, 1.0))[:, None]
    for tilt in (one.tilt for one in advice if tilting and one.tilt is not None):
        if not xp.may_be_true(tilt.amounts[:, 0] > 0):
            continue
        amounts = like(scale * tilt.amounts).T[..., None]
        if tilt.sharpening is not None:
            cooled.addcmul_(_gaps(cooled).mul_(like(tilt.sharpening)), amounts[0], value=-1)
        for amount, penalty in zip(amounts, like(tilt.penalties), strict=True):
            cooled.addcmul_(penalty, amount, value=-1)
    tokens, penalty = xp.join([one.tokens for one in advice]), xp.join([one.penalty for one in advice])
    xp.lower(xp.view(cooled), tokens, penalty * scale)
    return cooled


def anneal(scores: Tensor, advice: Annealing, rows: Array, temperature: float) -> Tensor:
    """Temperature annealing: scores that are the advised ones once the engine divides by `temperature`.

    They are normalised, because beam sampling adds them up across steps.
    """
    slope, chosen = (torch.as_tensor(part, device=scores.device) for part in (advice.slope, rows))
    penalty = _gaps(scores).sub_(advice.tail).clamp_(min=0).mul_(slope)
    annealed = (scores - penalty).log_softmax(1) * temperature
    # A beam that a constraint has left with no legal token has nothing to normalise.
    return torch.where(chosen[:, None] & annealed[:, :1].isnan().logical_not_(), annealed, scores)
