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

from tipguard.basins.arrays import Array, operations_for
from tipguard.basins.base import Annealing, BaseBasin, Reading, SpinSpace, View, saturating
from tipguard.basins.sampling import Sampling
from tipguard.basins.vocabulary import Vocabulary

STRAY_GAP = 6.0  # nats under the best token, from which a token is a stray
STRAY_LIMIT = 0.02  # stray mass, beyond the model's own at temperature 1, at which annealing starts
TAIL_GAP = 3.3  # nats under the best token, from which an annealed row's tail is cooled
TAIL_SLOPE = 4.0  # nats per nat; finite, so that a later grammar still has tokens to choose from
STRAY_MEMORY = 0.85  # share of the stray average kept per token
TIP_SHARE = 0.2  # the recent share of such strays at which the reply has tipped


def stray_masses(probs: Tensor, top: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """The chance, `(rows,)`, of drawing a stray: under `sampling`, and from `probs` as they are."""
    floor = top[:, None] * math.exp(-STRAY_GAP)
    kept = probs.topk(sampling.top_k, sorted=False).values if 0 < sampling.top_k < probs.shape[1] else probs
    weights = kept.log().div_(sampling.temperature).exp_()
    best = weights.amax(1)
    total, stray = weights.sum(1), torch.where(kept < floor, weights, 0).sum(1)
    # top_p and min_p both cut from the bottom, where the strays are, so no sort is needed.
    cut = (1 - sampling.top_p) * total
    if sampling.min_p:
        cut = cut.maximum(torch.where(weights < sampling.min_p * best[:, None], weights, 0).sum(1))
    native = torch.where(probs < floor, probs, 0).sum(1)
    return (stray - cut).clamp(min=0) / (total - cut).maximum(best), native


class NoiseState(NamedTuple):
    coming: Array  # the excess stray mass of the last choice, after any annealing
    share: Array  # its running average
    annealed: Array  # stays true, since a row that is reheated melts again


@dataclass(frozen=True, eq=False)
class Noise(BaseBasin[NoiseState]):
    name = "noise"
    warning = "the temperature is lifting tokens that the model all but rules out"
    intervention = "lowered the temperature for the rest of the reply"
    tip = "the reply is dissolving into noise"

    slope: Array  # (vocabulary,) TAIL_SLOPE; 0 for special tokens, so that a reply can always end

    @classmethod
    def build(cls, vocabulary: Vocabulary, spins: SpinSpace) -> Self:
        return cls(spins, TAIL_SLOPE * vocabulary.matching("(?s).").float())

    def possible(self, sampling: Sampling) -> bool:
        return sampling.effective_temperature > 1

    def start(self, prompt: Tensor) -> NoiseState:
        zero = prompt.new_zeros(len(prompt), dtype=torch.float32)
        return NoiseState(zero, zero, zero.bool())

    def absorb(self, state: NoiseState, token: Array) -> NoiseState:
        return state._replace(share=state.share * STRAY_MEMORY + state.coming * (1 - STRAY_MEMORY))

    def depth(self, state: NoiseState) -> Array:
        return saturating(state.share / TIP_SHARE)

    def read(self, state: NoiseState, view: View) -> tuple[NoiseState, Reading]:
        xp = operations_for(view.top)
        # Work over the whole vocabulary is faster in torch, on any device.
        top = torch.as_tensor(view.top).reshape(-1)
        masses = stray_masses(torch.as_tensor(view.probs).view(len(top), -1), top, view.sampling)
        stray, native = map(xp.view, masses)
        excess = xp.at_least(stray - native, 0)
        annealed = state.annealed | (excess >= STRAY_LIMIT / view.strength)
        coming = excess * ~annealed if view.steering else excess
        # The strays count as one rival, with the odds that sampling gives them against all other tokens.
        rival = view.top * stray / xp.at_least(1 - stray, stray)
        reading = Reading((excess**0.5, state.share**0.5, view.top), rival, annealed)
        return NoiseState(coming, state.share, annealed), reading

    def advise(self, state: NoiseState, view: View) -> Annealing:
        return Annealing(TAIL_GAP / math.sqrt(view.strength), self.slope)
