"""The two interventions. Rows that they do not act on keep their scores bit for bit."""

import torch
from torch import Tensor

from tipguard.basins.base import Annealing, Cooling, View

REACH = 6.0  # nats under the best token, after temperature, within which a token may well be chosen
FARTHEST_GAP = 100.0  # nats; stands in for the infinite gap of a masked token


def gap_is_narrow(advice: Cooling, view: View) -> Tensor:
    """Whether, for each row, a token to be cooled has a real chance of being chosen."""
    narrow = (view.probs.gather(1, advice.tokens) * (advice.penalty > 0)).amax(1) >= view.reach
    return narrow if advice.tilt is None else narrow | (advice.tilt.amount > 0)


def _gaps(scores: Tensor) -> Tensor:
    return (scores.amax(1, keepdim=True) - scores).clamp_(max=FARTHEST_GAP)


def cool(scores: Tensor, advice: list[Cooling], rows: Tensor, temperature: float, tilting: bool) -> Tensor:
    """Gap cooling: lower each bad token of `rows` by the largest penalty that a basin asks for."""
    # The engine divides by its temperature afterwards, which must not melt the penalty away.
    scale = (rows * max(temperature, 1.0))[:, None]
    cooled = scores.clone()
    for tilt in (one.tilt for one in advice if tilting and one.tilt is not None):
        penalty = _gaps(cooled).mul_(tilt.sharpening).add_(tilt.penalty)
        cooled.addcmul_(penalty, scale * tilt.amount[:, None], value=-1)
    tokens = torch.cat([one.tokens for one in advice], 1)
    lowered = cooled.gather(1, tokens).addcmul_(
        torch.cat([one.penalty for one in advice], 1), scale, value=-1
    )
    return cooled.scatter_reduce_(1, tokens, lowered, "amin")


def anneal(scores: Tensor, advice: Annealing, rows: Tensor, temperature: float) -> Tensor:
    """Temperature annealing: scores that are the advised ones once the engine divides by `temperature`.

    They are normalised, because beam sampling adds them up across steps.
    """
    penalty = _gaps(scores).sub_(advice.tail).clamp_(min=0).mul_(advice.slope)
    return torch.where(rows[:, None], (scores - penalty).log_softmax(1).mul_(temperature), scores)
