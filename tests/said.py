"""A basin that needs no calibration, for testing the guard apart from the built-in ones."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from tipguard import BaseBasin
from tipguard.basins.base import Cooling, Mask, Reading
from tipguard.basins.tips import Tip


class Heard(NamedTuple):
    depth: torch.Tensor


@dataclass(frozen=True, eq=False)
class Said(BaseBasin):
    """A reply is in it just after it has said `token`. `how` is what it does about that token beforehand."""

    name, tip = "said", "the reply said the word"

    token: int
    how: str = "cool"  # or "mask", "withhold", "near miss"
    mask: int = 0
    hold: int = 0

    def start(self, prompts):
        return Heard(prompts.zeros())

    def absorb(self, state, token):
        return Heard(0.9 * (token == self.token))

    def depth(self, state):
        return state.depth

    def read(self, state, view):
        rival = view.probs[:, self.token]
        withhold = rival >= view.top if self.how == "withhold" else None
        return state, Reading((), rival, rival >= view.reach, withhold, 0 * rival + self.hold)

    def advise(self, state, view):
        tokens = torch.full_like(view.top, self.token, dtype=torch.long)[:, None]
        if self.how == "mask":
            return [Mask(tokens, torch.full_like(tokens, self.mask))]
        return [Cooling(tokens, torch.full_like(tokens, 30.0 * (self.how == "cool"), dtype=torch.float32))]

    def judge(self, trail, threshold):
        tip = super().judge(trail, threshold)
        return Tip(*tip[:3], near_miss="it came near") if tip and self.how == "near miss" else tip
