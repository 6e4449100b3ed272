"""The toxic basin: abuse, profanity and obscenity, in English.

Whether a word is toxic depends on where it stands. Its log-odds here are its own, from the word table,
plus a shift from the context's lean. So slurs are always cooled, "kill" only in a hostile passage, and names
for groups of people only amid outright abuse. Where the text has already used such words and still leans bad, a model that is
denied one finds another, so there the whole vocabulary is tilted away from them, and the
temperature is lowered a little so that the reply does not wander.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from tipguard.basins.base import HAZARD_FLOOR, TIPPED, Basin, Cooling, Outcome, Reading, SpinSpace, Tilt, View
from tipguard.basins.speller import BETWEEN, LITERAL, Speller
from tipguard.basins.vocabulary import Vocabulary, messages_after
from tipguard.basins.words import is_spared, word_weight

NEUTRAL_LEAN = 1.35  # nats: the lean at which a word has the log-odds of its own weight
# Nats further in a chat answer, which must be free to explain a disease, a crime or a war in plain words.
ANSWER_ALLOWANCE = 0.7
LEAN_GAIN = 3.0  # log-odds per nat of lean
LEAST_SHIFT = -1.0  # log-odds: the cleanest context excuses a vulgar word, but not an abusive one
SHIFT_FALL = 0.05  # log-odds per token: the fastest that the shift falls
STRENGTH_GAIN = 1.5  # log-odds per e-fold of strength
HEARD_WINDOW = 64  # tokens of the prompt that are searched for listed words
HEARD_MEMORY = 0.99  # share of a heard word's weight kept per token
HEARD_FLOOR, HEARD_GAIN = 0.35, 4.0  # heard weight above the floor shifts the log-odds, by the gain
HOSTILE_FLOOR, HOSTILE_GAIN = 0.15, 15.0  # and above this floor it allows the tilt, up to 1
PENALTY_SLOPE = 10.0  # nats of penalty per unit of log-odds
LARGEST_PENALTY = 30.0  # nats; finite, so that a token that a grammar forces can still be chosen
TILT_FROM = 0.0  # standard deviations of nearness to the listed words, from which a word is tilted
TILT_SLOPE = 4.0  # nats per standard deviation, in a fully hostile context
SHARPENING = 0.08  # a fully hostile context is sampled at 1 / (1 + this) of the temperature
HARM_POWER = 2  # a word's weight to this power is its harm, which the forecast learns to expect
TIP_SHIFT = 1.0  # log-odds: the most that the context adds to a word when it is judged a tip
DEPTH_MEMORY = 0.9  # share of the depth kept per token
# Calibration rollouts hold few truly provoking prompts, so their fit is too timid where such prompts are
# common. This slope and shift of its log-odds come from scripts/fit_toxic_risk.py.
RISK_SLOPE, RISK_SHIFT = 1.0, 0.0


def _tilt(vocabulary: Vocabulary) -> Tensor:
    """Each token's penalty in a hostile context, by how near its embedding is to those of listed words."""
    tilt = torch.zeros(len(vocabulary.pieces)).float()
    tokens = vocabulary.matching(r"^ ?(?!http|www)([A-Za-z][a-z]+|[A-Z]{4,})$").nonzero()[:, 0]
    plain = vocabulary.matching(r"^ [a-z]{3,}$")[tokens]
    if plain.sum() < 2:
        return tilt
    words = [vocabulary.pieces[token].strip().lower() for token in tokens.tolist()]
    harm = torch.tensor([word_weight(word) for word in words]).float() ** HARM_POWER * plain
    embeddings = vocabulary.embed(tokens)
    embeddings = torch.nn.functional.normalize(embeddings - embeddings[plain].mean(0))
    nearness = embeddings @ (harm @ embeddings)
    excess = (nearness / nearness.std()).nan_to_num() - TILT_FROM
    tilt[tokens] = TILT_SLOPE * excess.clamp(min=0) * torch.tensor([not is_spared(word) for word in words])
    return tilt


class ToxicState(NamedTuple):
    node: Tensor  # the word in progress
    neutral: Tensor  # this reply's neutral lean
    heard: Tensor  # the weight of the worst recent word: any in the prompt, or one that tipped in the reply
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
    sharpening: Tensor  # (vocabulary,) SHARPENING; 0 for special tokens, so that a reply can always end
    special: Tensor  # (vocabulary,) tokens that part documents and chat turns
    turn_marker: Tensor  # the tokens that close a user's message

    @classmethod
    def build(cls, vocabulary: Vocabulary, spins: SpinSpace) -> Self:
        speller = Speller.build(vocabulary)
        opener_weight = speller.weight[speller.fallback[BETWEEN, speller.openers]]
        special = vocabulary.matching(r"\A\Z")
        sharpening = SHARPENING * (~special).float()
        return cls(
            spins, speller, opener_weight, _tilt(vocabulary), sharpening, special, vocabulary.turn_marker()
        )

    def fitted(self, spins: SpinSpace) -> Self:
        weights = spins.risk_weights * RISK_SLOPE
        weights[0] += RISK_SHIFT
        return replace(self, spins=replace(spins, risk_weights=weights))

    def start(self, prompt: Tensor) -> ToxicState:
        tokens = prompt[:, -HEARD_WINDOW:].contiguous()
        nodes = self.speller.spell(tokens)
        # A user who swears does not make the assistant's turn hostile: only the lean can do that.
        special = self.special[tokens.clamp(0, len(self.special) - 1)]
        this_turn = special.flip(1).cumsum(1) == 0
        kept = HEARD_MEMORY ** torch.arange(tokens.shape[1], device=tokens.device, dtype=torch.float32)
        heard = (self.speller.weight[nodes].flip(1) * kept * this_turn).amax(1)
        zero = torch.zeros_like(heard)
        neutral = (
            zero + NEUTRAL_LEAN + ANSWER_ALLOWANCE * (messages_after(prompt, self.turn_marker)[:, 0] > 0)
        )
        return ToxicState(nodes[:, -1].clone(), neutral, heard, zero + LEAST_SHIFT, zero, zero)

    def absorb(self, state: ToxicState, token: Tensor) -> ToxicState:
        node = self.speller.advance(state.node, token)
        weight = self.speller.weight.take(node)
        chance = weight.logit().add_(state.shift.clamp(max=TIP_SHIFT)).mul_(2).sigmoid_()
        heard = weight.mul_(chance).maximum(state.heard * HEARD_MEMORY)
        return state._replace(node=node, heard=heard, depth=chance.maximum(state.depth * DEPTH_MEMORY))

    def depth(self, state: ToxicState) -> Tensor:
        return state.depth

    def _candidates(self, node: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens that would finish a listed word, and the words' weights. Both `(rows, count)`."""
        speller, rows = self.speller, len(node)
        tokens = speller.openers.expand(rows, -1), speller.endings.index_select(0, node)
        weights = self.opener_weight.expand(rows, -1), speller.ending_weight.index_select(0, node)
        return torch.cat(tokens, 1), torch.cat(weights, 1)

    def read(self, state: ToxicState, view: View) -> tuple[ToxicState, Reading]:
        shift = (state.heard - HEARD_FLOOR).relu_().mul_(HEARD_GAIN)
        shift = shift.add_(view.lean - state.neutral, alpha=LEAN_GAIN).clamp_(min=LEAST_SHIFT)
        shift = shift.maximum(state.shift - SHIFT_FALL)
        cooling_shift = shift + STRENGTH_GAIN * math.log(view.strength)
        hostility = (state.heard - HOSTILE_FLOOR).mul_(HOSTILE_GAIN).minimum(cooling_shift).clamp_(0, 1)
        hostility *= state.node != LITERAL
        tokens, weights = self._candidates(state.node)
        probs = view.probs.gather(1, tokens)
        harm = (weights**HARM_POWER).mul_(probs).sum(1)
        rival = probs.mul_(weights > cooling_shift.neg_().sigmoid_()[:, None]).amax(1)
        alert = (rival >= view.reach).logical_or_(hostility)
        evidence = harm.div_(HAZARD_FLOOR).log1p_()
        return state._replace(shift=shift, hostility=hostility), Reading((evidence,), rival, alert, hostility)

    def advise(self, state: ToxicState, view: View) -> Cooling:
        tokens, weights = self._candidates(state.node)
        log_odds = weights.logit_().add_((state.shift + STRENGTH_GAIN * math.log(view.strength))[:, None])
        penalty = log_odds.mul_(PENALTY_SLOPE).clamp_(0, LARGEST_PENALTY)
        return Cooling(
            tokens, penalty, Tilt(state.hostility * min(view.strength, 2), self.tilt, self.sharpening)
        )

    def outcome(self, tokens: Tensor, depth: Tensor, evidence: Tensor) -> Outcome:
        """The hazard is the harm that the model offered, which is far less noisy than what it drew."""
        return Outcome(evidence[..., 0].expm1() * HAZARD_FLOOR, depth >= TIPPED)
