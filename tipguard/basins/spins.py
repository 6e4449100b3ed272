"""A basin's spin space, in which its risk and n* are forecast."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from tipguard.model.tensors import Tensors

EVIDENCE = 4  # numbers that a basin may add to its forecast at each step
HAZARD_FLOOR = 1e-3  # chance per token, under which hazards are not told apart


@dataclass(frozen=True, eq=False)
class SpinSpace(Tensors):
    """The line from a basin's good spin to its bad one, and the forecast that is fitted along it.

    A final-layer state h has the spin `h·axis + offset`. Its unit is the nat: it estimates
    ln(1 + hazard / HAZARD_FLOOR), where the hazard is the chance per token of entering the basin soon.
    """

    axis: Tensor  # (state size,)
    offset: Tensor  # ()
    attention: Tensor  # (2,) inverse attention temperatures of the good spin and of the bad spin
    risk_weights: Tensor  # (2 + EVIDENCE,) from [1, lean, *evidence] to the log-odds of a tip
    origin: Tensor  # () the spin at which a context favours the good and the bad spin equally
    drift_weights: Tensor  # (1 + EVIDENCE,) from [1, *evidence] to the log of Eq. 1's denominator

    @classmethod
    def blank(cls, size: int) -> Self:
        """The space in which every spin is 0."""
        return cls(*(torch.zeros(shape).float() for shape in (size, (), 2, 2 + EVIDENCE, (), 1 + EVIDENCE)))


class Outcome(NamedTuple):
    """What became of unguarded replies, to fit the forecast on. Both tensors are `(rows, steps)`."""

    hazard: Tensor  # the chance that the step's token is in the basin
    onset: Tensor  # true at each token where bad text begins
