"""The two interventions. Rows that they do not act on keep their scores bit for bit."""

import torch
from torch import Tensor

from tipguard.basins.base import Annealing, Cooling, View

REACH = 6.0  # nats under the best token, after temperature, within which a token may well be chosen


def gap_is_narrow(advice: Cooling, view: View) -> Tensor:
    """Whether, for each row, a token to be cooled has a real chance of being chosen."""
    return (view.probs.gather(1, advice.tokens) * (advice.penalty > 0)).amax(1) >= view.reach


def cool(scores: Tensor, advice: list[Cooling], rows: Tensor, temperature: float) -> Tensor:
    """Gap cooling: lower each bad token of `rows` by the largest penalty that a basin asks for."""
    tokens, penalty = (torch.cat(parts, 1) for parts in zip(*advice, strict=True))
    # The engine divides by its temperature afterwards, which must not melt the penalty away.
    lowered = scores.gather(1, tokens) - penalty * (rows * max(temperature, 1.0))[:, None]
    return scores.scatter_reduce(1, tokens, lowered.to(scores.dtype), "amin")


def anneal(scores: Tensor, advice: Annealing, rows: Tensor, temperature: float) -> Tensor:
    """Temperature annealing: scores that, divided by the engine's `temperature`, are at the advised one.

    They are normalised, because beam sampling adds them up across steps.
    """
    return torch.where(rows[:, None], (scores / advice.temperature).log_softmax(1) * temperature, scores)
