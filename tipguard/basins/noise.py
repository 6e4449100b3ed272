"""The noise basin: incoherence from too hot a distribution.

A temperature above 1 lifts the long tail of tokens that the model all but rules out. One such *stray*
token flattens the next distribution, which makes the next more likely, and the reply melts. The basin
measures the stray mass that survives the user's own truncation, and anneals a row once it is dangerous.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from tipguard.basins.base import Annealing, BaseBasin, Reading, saturating
from tipguard.basins.inputs import Choosing, Lab, Prompts, View
from tipguard.model.sampling import Sampling


@dataclass(frozen=True)
class NoiseSettings:
    stray_gap: float = 6.0  # nats under the best token, from which a token is a stray
    stray_limit: float = (
        0.02  # stray mass, beyond the model's own at temperature 1, at which annealing starts
    )
    tail_gap: float = 3.3  # nats under the best token, from which an annealed row's tail is cooled
    tail_slope: float = 4.0  # nats per nat; finite, so that a later grammar still has tokens to choose from
    stray_memory: float = 0.85  # share of the stray average kept per token
    tip_share: float = 0.2  # the recent share of such strays at which the reply has tipped


def stray_masses(probs: Tensor, floor: Tensor, choosing: Choosing) -> tuple[Tensor, Tensor]:
    """The chance, `(rows,)`, of a token under `floor`: as it is chosen, and from `probs` as they are."""
    kept, floor = probs, floor[:, None]
    if 0 < choosing.widest < probs.shape[1]:
        kept = probs.topk(choosing.widest).values
        kept = kept * (torch.arange(choosing.widest, device=probs.device) < choosing.top_k[:, None])
    weights = kept.log().div_(choosing.temperature.clamp(min=1)[:, None]).exp_()
    best = weights.amax(1)
    total, stray = weights.sum(1), torch.where(kept < floor, weights, 0).sum(1)
    # top_p and min_p both cut from the bottom, where the strays are, so no sort is needed.
    under = torch.where(weights < (choosing.min_p * best)[:, None], weights, 0).sum(1)
    cut = under.maximum((1 - choosing.top_p) * total)
    native = torch.where(probs < floor, probs, 0).sum(1)
    return (stray - cut).clamp(min=0) / (total - cut).maximum(best), native


class NoiseState(NamedTuple):
    coming: Tensor  # the excess stray mass of the last choice, after any annealing
    share: Tensor  # its running average
    annealed: Tensor  # stays true, since a row that is reheated melts again


@dataclass(frozen=True, eq=False)
class Noise(BaseBasin[NoiseState]):
    name = "noise"
    learns_from_rollouts = True
    warning = "the temperature is lifting tokens that the model all but rules out"
    intervention = "lowered the temperature for the rest of the reply"
    tip = "the reply is dissolving into noise"

    slope: Tensor  # (vocabulary,) the tail's slope; 0 for special tokens, so that a reply can always end
    settings: NoiseSettings = NoiseSettings()

    @classmethod
    def calibrate(cls, lab: Lab) -> Self:
        return cls(cls.settings.tail_slope * lab.vocabulary.matching("(?s).").float())

    def possible(self, sampling: Sampling) -> bool:
        return sampling.effective_temperature > 1

    def start(self, prompts: Prompts) -> NoiseState:
        return NoiseState(prompts.zeros(), prompts.zeros(), prompts.zeros(dtype=torch.bool))

    def absorb(self, state: NoiseState, token: Tensor) -> NoiseState:
        return state._replace(share=state.coming.lerp(state.share, self.settings.stray_memory))

    def depth(self, state: NoiseState) -> Tensor:
        return saturating(state.share / self.settings.tip_share)

    def read(self, state: NoiseState, view: View) -> tuple[NoiseState, Reading]:
        stray, native = stray_masses(view.probs, view.top * math.exp(-self.settings.stray_gap), view.choosing)
        excess = (stray - native).clamp_(min=0)
        annealed = state.annealed | (excess * view.choosing.strength >= self.settings.stray_limit)
        coming = excess * ~annealed if view.steering else excess
        # The strays count as one rival, with the odds that sampling gives them against all other tokens.
        rival = view.top * stray / stray.maximum(1 - stray)
        reading = Reading((excess.sqrt(), state.share.sqrt(), view.top), rival, annealed)
        return NoiseState(coming, state.share, annealed), reading

    def advise(self, state: NoiseState, view: View) -> list[Annealing]:
        tail = self.settings.tail_gap * view.choosing.strength.rsqrt()
        return [Annealing(torch.ones_like(tail), tail, self.slope)]
