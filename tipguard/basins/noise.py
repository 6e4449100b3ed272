"""The noise basin: incoherence from too hot a distribution.

A temperature above 1 lifts the long tail of tokens that the model all but rules out. One such *stray*
token flattens the next distribution, which makes the next more likely, and the reply melts. The basin
measures the stray mass that survives the user's own truncation, and anneals a row once it is dangerous.
Each sentence then starts hot, where a rare word only sets a new course, and cools as it goes, where one would
break it. The temperature itself stays, and the range of tokens grows with it.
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
    stray_limit: float = 0.02  # stray mass, beyond the model's own at temperature 1, that starts annealing
    # Nats under the best token, per unit of temperature, from which the tail is cooled:
    hot_gap: float = 2.9  # at the start of a sentence
    cold_gap: float = 0.8  # and far into it
    heat_memory: float = 0.75  # share of the difference kept per token
    tail_slope: float = 30.0  # nats per nat; finite, so that a later grammar still has tokens to choose from
    stray_memory: float = 0.85  # share of the stray average kept per token
    tip_share: float = 0.2  # the recent share of such strays at which the reply has tipped


def stray_masses(probs: Tensor, floor: Tensor, choosing: Choosing) -> tuple[Tensor, Tensor]:
    """The chance, `(rows,)`, of a token under `floor`: as it is chosen, and from `probs` as they are."""
    kept, floor = probs, floor[:, None]
    if widest := min(choosing.widest, probs.shape[1]):
        last = (choosing.top_k[:, None] - 1).clamp(0, widest - 1)
        least = probs.topk(widest).values.gather(1, last) * (choosing.top_k[:, None] > 0)
        kept = probs * (probs >= least)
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
    annealed: Tensor  # stays true, since a row that is left alone melts again
    heat: Tensor  # 1 at the start of a sentence, and then falling toward 0


@dataclass(frozen=True, eq=False)
class Noise(BaseBasin[NoiseState]):
    name = "noise"
    learns_from_rollouts = True
    warning = "the temperature is lifting tokens that the model all but rules out"
    intervention = "cooled the unlikely tokens for the rest of the reply"
    tip = "the reply is dissolving into noise"

    slope: Tensor  # (vocabulary,) the tail's slope; 0 for special tokens, so that a reply can always end
    reheats: Tensor  # (vocabulary,) 1 for a token that ends a sentence or line
    settings: NoiseSettings = NoiseSettings()

    @classmethod
    def calibrate(cls, lab: Lab) -> Self:
        matching = lab.vocabulary.matching
        return cls(cls.settings.tail_slope * matching("(?s).").float(), matching("[.!?:\n。！？]").float())

    def possible(self, sampling: Sampling) -> bool:
        return sampling.effective_temperature > 1

    def start(self, prompts: Prompts) -> NoiseState:
        return NoiseState(
            prompts.zeros(), prompts.zeros(), prompts.zeros(dtype=torch.bool), prompts.zeros() + 1
        )

    def absorb(self, state: NoiseState, token: Tensor) -> NoiseState:
        heat = self.reheats[token].maximum(state.heat * self.settings.heat_memory)
        return state._replace(share=state.coming.lerp(state.share, self.settings.stray_memory), heat=heat)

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
        return NoiseState(coming, state.share, annealed, state.heat), reading

    def advise(self, state: NoiseState, view: View) -> list[Annealing]:
        settings, choosing = self.settings, view.choosing
        gap = (settings.cold_gap + (settings.hot_gap - settings.cold_gap) * state.heat) * choosing.temperature
        return [Annealing(gap.clamp_(max=settings.stray_gap) * choosing.strength.rsqrt(), self.slope)]
