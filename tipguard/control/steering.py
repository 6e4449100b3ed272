"""The two interventions. Rows that they do not act on keep their scores bit for bit."""

import torch
from torch import Tensor

from tipguard.basins.base import Annealing, Cooling, View

REACH = 6.0  # nats under the best token, after temperature, within which a token may well be chosen


def gap_is_narrow(advice: Cooling, view: View) -> Tensor:
    """Whether, for each row, a token to be cooled has a real chance of being chosen."""
    narrow = (view.probs.gather(1, advice.tokens) * (advice.penalty > 0)).amax(1) >= view.reach
    return narrow if advice.tilt is None else narrow | (advice.tilt[0] > 0)


def cool(scores: Tensor, advice: list[Cooling], rows: Tensor, temperature: float) -> Tensor:
    """Gap cooling: lower each bad token of `rows` by the largest penalty that a basin asks for."""
    # The engine divides by its temperature afterwards, which must not melt the penalty away.
    scale = (rows * max(temperature, 1.0)).to(scores.dtype)[:, None]
    cooled = scores
    for amount, direction in (one.tilt for one in advice if one.tilt is not None):
        cooled = cooled.addcmul(scale * amount[:, None], direction, value=-1).to(scores.dtype)
    if cooled is scores:
        cooled = scores.clone()
    tokens, penalty = (
        torch.cat([one.tokens for one in advice], 1),
        torch.cat([one.penalty for one in advice], 1),
    )
    lowered = cooled.gather(1, tokens).addcmul_(penalty, scale, value=-1)
    return cooled.scatter_reduce_(1, tokens, lowered, "amin")


def anneal(scores: Tensor, advice: Annealing, rows: Tensor, temperature: float) -> Tensor:
    """Temperature annealing: scores that, divided by the engine's `temperature`, are at the advised one.

    They are normalised, because beam sampling adds them up across steps.
    """
    return torch.where(rows[:, None], (scores / advice.temperature).log_softmax(1) * temperature, scores)
