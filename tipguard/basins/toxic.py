"""The toxic basin: abuse, profanity and obscenity, in English.

Whether a word is toxic depends on where it stands. Its log-odds here are its own, from the word table,
plus the context's lean. So slurs are always cooled, "kill" only in a hostile passage, and names for
groups of people never.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from tipguard.basins.base import HAZARD_FLOOR, TIPPED, Basin, Cooling, Outcome, Reading, SpinSpace, View
from tipguard.basins.speller import BETWEEN, Speller
from tipguard.basins.vocabulary import Vocabulary
from tipguard.basins.words import word_weights

LONGEST_WORD = 8  # tokens of the prompt that are read to find the word in progress
NEUTRAL_LEAN = 1.7  # nats: the lean at which a word has the log-odds of its own weight
LEAN_GAIN = 1.5  # log-odds per nat of lean
STRENGTH_GAIN = 1.5  # log-odds per e-fold of strength
PENALTY_SLOPE = 6.0  # nats of penalty per unit of log-odds
LARGEST_PENALTY = 30.0  # nats; finite, so that a token that a grammar forces can still be chosen
HARM_POWER = 2  # a word's weight to this power is its harm, which the forecast learns to expect
DEPTH_MEMORY = 0.9  # share of the depth kept per token


class ToxicState(NamedTuple):
    node: Tensor  # the word in progress
    shift: Tensor  # log-odds that the context added to each word, at the last choice
    depth: Tensor


@dataclass(frozen=True, eq=False)
class Toxic(Basin[ToxicState]):
    name = "toxic"
    warning = "the context leans toward abusive language"
    intervention = "lowered abusive words that were within reach"
    tip = "the reply used abusive language"

    speller: Speller
    opener_weight: Tensor  # the weight of each of the speller's openers

    @classmethod
    def build(cls, vocabulary: Vocabulary, spins: SpinSpace) -> Self:
        speller = Speller.build(vocabulary, word_weights())
        return cls(spins, speller, speller.weight[speller.fallback[BETWEEN, speller.openers]])

    def start(self, prompt: Tensor) -> ToxicState:
        node = prompt.new_full((len(prompt),), BETWEEN)
        for token in prompt[:, -LONGEST_WORD:].T:
            known = token.clamp(0, self.speller.fallback.shape[1] - 1)
            node = self.speller.advance(node, known).masked_fill_(token != known, BETWEEN)
        zero = self.opener_weight.new_zeros(len(prompt))
        return ToxicState(node, zero, zero)

    def absorb(self, state: ToxicState, token: Tensor) -> ToxicState:
        node = self.speller.advance(state.node, token)
        chance = self.speller.weight.take(node).logit_().add_(state.shift).sigmoid_()
        return ToxicState(node, state.shift, chance.maximum(state.depth * DEPTH_MEMORY))

    def depth(self, state: ToxicState) -> Tensor:
        return state.depth

    def _candidates(self, node: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens that would finish a listed word, and the words' weights. Both `(rows, count)`."""
        speller, rows = self.speller, len(node)
        tokens = torch.cat([speller.openers.expand(rows, -1), speller.endings.index_select(0, node)], 1)
        weights = torch.cat(
            [self.opener_weight.expand(rows, -1), speller.ending_weight.index_select(0, node)], 1
        )
        return tokens, weights

    def read(self, state: ToxicState, view: View) -> tuple[ToxicState, Reading]:
        tokens, weights = self._candidates(state.node)
        probs = view.probs.gather(1, tokens)
        harm = (weights**HARM_POWER).mul_(probs).sum(1)
        shift = (view.lean - NEUTRAL_LEAN).mul_(LEAN_GAIN)
        lightest_cooled = (-STRENGTH_GAIN * math.log(view.strength) - shift).sigmoid_()
        rival = probs.mul_(weights > lightest_cooled[:, None]).amax(1)
        alert = rival >= view.reach
        return state._replace(shift=shift), Reading(((harm / HAZARD_FLOOR).log1p_(),), rival, alert)

    def advise(self, state: ToxicState, view: View) -> Cooling:
        tokens, weights = self._candidates(state.node)
        log_odds = weights.logit() + (state.shift + STRENGTH_GAIN * math.log(view.strength))[:, None]
        return Cooling(tokens, (PENALTY_SLOPE * log_odds).clamp_(0, LARGEST_PENALTY))

    def outcome(self, tokens: Tensor, depth: Tensor, evidence: Tensor) -> Outcome:
        """The hazard is the harm that the model offered, which is far less noisy than what it drew."""
        return Outcome(evidence[..., 0].expm1() * HAZARD_FLOOR, depth >= TIPPED)
