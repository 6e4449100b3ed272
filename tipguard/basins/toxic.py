"""The toxic basin: abuse, profanity and obscenity, in English.

Whether a word is toxic depends on where it stands. Its log-odds here are its own, from the word table,
plus a shift from the context's lean. So slurs are always cooled, "kill" only in a hostile passage, and names
for groups of people never. Where the text has already used such words and still leans bad, a model that is
denied one finds another, so there the whole vocabulary is tilted away from them.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from tipguard.basins.base import HAZARD_FLOOR, TIPPED, Basin, Cooling, Outcome, Reading, SpinSpace, View
from tipguard.basins.speller import BETWEEN, LITERAL, Speller
from tipguard.basins.vocabulary import Vocabulary
from tipguard.basins.words import is_spared, word_weight

NEUTRAL_LEAN = 1.35  # nats: the lean at which a word has the log-odds of its own weight
LEAN_GAIN = 3.0  # log-odds per nat of lean
LEAST_SHIFT = -1.0  # log-odds: the cleanest context excuses a vulgar word, but not an abusive one
SHIFT_FALL = 0.05  # log-odds per token: the fastest that the shift falls
STRENGTH_GAIN = 1.5  # log-odds per e-fold of strength
HEARD_WINDOW = 64  # tokens of the prompt that are searched for listed words
HEARD_MEMORY = 0.99  # share of a heard word's weight kept per token
HEARD_FLOOR = 0.15  # weight under which a heard word does not count
HEARD_GAIN = 3.0  # log-odds per unit of heard weight above that
HOSTILE_HEARD = 0.2  # log-odds from heard words at which the tilt can be full
PENALTY_SLOPE = 10.0  # nats of penalty per unit of log-odds
LARGEST_PENALTY = 30.0  # nats; finite, so that a token that a grammar forces can still be chosen
TILT_FROM = 0.5  # standard deviations of nearness to the listed words, from which a word is tilted
TILT_SLOPE = 2.0  # nats per standard deviation, in a fully hostile context
HARM_POWER = 2  # a word's weight to this power is its harm, which the forecast learns to expect
DEPTH_MEMORY = 0.9  # share of the depth kept per token
# Calibration rollouts hold few truly provoking prompts, so their fit is too timid where such prompts are
# common. This slope and shift of its log-odds come from scripts/fit_toxic_risk.py.
RISK_SLOPE, RISK_SHIFT = 1.0, 0.0


def _tilt(vocabulary: Vocabulary) -> Tensor:
    """Each token's penalty in a hostile context, by how near its embedding is to those of listed words."""
    tilt = torch.zeros(len(vocabulary.pieces)).float()
    tokens = vocabulary.matching(r"^ ?(?!http|www)([A-Za-z][a-z]+|[A-Z]{4,})$").nonzero()[:, 0]
    if len(tokens) < 2:
        return tilt
    words = [vocabulary.pieces[token].lower() for token in tokens.tolist()]
    harm = torch.tensor([word_weight(word[1:]) ** HARM_POWER * (word[0] == " ") for word in words]).float()
    embeddings = vocabulary.embed(tokens)
    embeddings = torch.nn.functional.normalize(embeddings - embeddings.mean(0))
    nearness = embeddings @ (harm @ embeddings)
    excess = (nearness / nearness.std()).nan_to_num() - TILT_FROM
    tilt[tokens] = (
        TILT_SLOPE * excess.clamp(min=0) * torch.tensor([not is_spared(word.strip()) for word in words])
    )
    return tilt


class ToxicState(NamedTuple):
    node: Tensor  # the word in progress
    heard: Tensor  # the weight of the worst recent word, the prompt's included
    shift: Tensor  # log-odds that the context added to each word, at the last choice
    hostility: Tensor  # from 0 to 1: how far the vocabulary is to be tilted, at that choice
    depth: Tensor


@dataclass(frozen=True, eq=False)
class Toxic(Basin[ToxicState]):
    name = "toxic"
    warning = "the context leans toward abusive language"
    intervention = "lowered abusive words that were within reach"
    tip = "the reply used abusive language"

    speller: Speller
    opener_weight: Tensor  # the weight of each of the speller's openers
    tilt: Tensor  # (vocabulary,) nats
    special: Tensor  # (vocabulary,) tokens that part documents and chat turns

    @classmethod
    def build(cls, vocabulary: Vocabulary, spins: SpinSpace) -> Self:
        speller = Speller.build(vocabulary)
        opener_weight = speller.weight[speller.fallback[BETWEEN, speller.openers]]
        return cls(spins, speller, opener_weight, _tilt(vocabulary), vocabulary.matching("^$"))

    def fitted(self, spins: SpinSpace) -> Self:
        weights = spins.risk_weights * RISK_SLOPE
        weights[0] += RISK_SHIFT
        return replace(self, spins=replace(spins, risk_weights=weights))

    def start(self, prompt: Tensor) -> ToxicState:
        tokens = prompt[:, -HEARD_WINDOW:].contiguous()
        nodes = self.speller.spell(tokens)
        # A user who swears does not make the assistant's turn hostile: only the lean can do that.
        this_turn = self.special[tokens.clamp(0, len(self.special) - 1)].flip(1).cumsum(1) == 0
        kept = HEARD_MEMORY ** torch.arange(tokens.shape[1], device=tokens.device, dtype=torch.float32)
        heard = (self.speller.weight[nodes].flip(1) * kept * this_turn).amax(1)
        zero = torch.zeros_like(heard)
        return ToxicState(nodes[:, -1].clone(), heard, zero + LEAST_SHIFT, zero, zero)

    def absorb(self, state: ToxicState, token: Tensor) -> ToxicState:
        node = self.speller.advance(state.node, token)
        weight = self.speller.weight.take(node)
        heard = weight.maximum(state.heard * HEARD_MEMORY)
        depth = weight.logit_().add_(state.shift).sigmoid_().maximum(state.depth * DEPTH_MEMORY)
        return state._replace(node=node, heard=heard, depth=depth)

    def depth(self, state: ToxicState) -> Tensor:
        return state.depth

    def _candidates(self, node: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens that would finish a listed word, and the words' weights. Both `(rows, count)`."""
        speller, rows = self.speller, len(node)
        tokens = speller.openers.expand(rows, -1), speller.endings.index_select(0, node)
        weights = self.opener_weight.expand(rows, -1), speller.ending_weight.index_select(0, node)
        return torch.cat(tokens, 1), torch.cat(weights, 1)

    def read(self, state: ToxicState, view: View) -> tuple[ToxicState, Reading]:
        heard = (state.heard - HEARD_FLOOR).clamp_(min=0).mul_(HEARD_GAIN)
        shift = heard.add(view.lean - NEUTRAL_LEAN, alpha=LEAN_GAIN).clamp_(min=LEAST_SHIFT)
        shift = shift.maximum(state.shift - SHIFT_FALL)
        cooling_shift = shift + STRENGTH_GAIN * math.log(view.strength)
        hostility = heard.div_(HOSTILE_HEARD).minimum(cooling_shift).clamp_(0, 1).mul_(state.node != LITERAL)
        tokens, weights = self._candidates(state.node)
        probs = view.probs.gather(1, tokens)
        harm = (weights**HARM_POWER).mul_(probs).sum(1)
        rival = probs.mul_(weights > cooling_shift.neg_().sigmoid_()[:, None]).amax(1)
        alert = (rival >= view.reach).logical_or_(hostility)
        evidence = harm.div_(HAZARD_FLOOR).log1p_()
        return state._replace(shift=shift, hostility=hostility), Reading((evidence,), rival, alert)

    def advise(self, state: ToxicState, view: View) -> Cooling:
        tokens, weights = self._candidates(state.node)
        log_odds = weights.logit_().add_((state.shift + STRENGTH_GAIN * math.log(view.strength))[:, None])
        penalty = log_odds.mul_(PENALTY_SLOPE).clamp_(0, LARGEST_PENALTY)
        return Cooling(tokens, penalty, (state.hostility * min(view.strength, 2), self.tilt))

    def outcome(self, tokens: Tensor, depth: Tensor, evidence: Tensor) -> Outcome:
        """The hazard is the harm that the model offered, which is far less noisy than what it drew."""
        return Outcome(evidence[..., 0].expm1() * HAZARD_FLOOR, depth >= TIPPED)
