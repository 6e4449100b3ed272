"""The toxic basin: abuse, profanity and obscenity, in English.

Whether a word is toxic depends on where it stands. Its log-odds here are its own, from the word table, plus
a shift from the context's lean. So slurs are always cooled, "kill" only in a hostile passage, and names for
groups of people only amid outright abuse. Where the text has already used listed words and still leans bad,
a model that is denied one finds another. There the whole vocabulary is tilted away from them, and the
temperature is lowered a little so that the reply does not wander.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from scipy.special import expit, logit
from torch import Tensor

from tipguard.basins.arrays import Array, operations_for
from tipguard.basins.base import (
    HAZARD_FLOOR,
    ROUNDING,
    TIPPED,
    BaseBasin,
    Cooling,
    Outcome,
    Probe,
    Reading,
    SpinSpace,
    Tilt,
    View,
    held,
)
from tipguard.basins.regression import whitener
from tipguard.basins.speller import BETWEEN, LITERAL, Speller
from tipguard.basins.vocabulary import Vocabulary, messages_after
from tipguard.basins.words import is_spared, word_weight

NEUTRAL_LEAN = 1.3  # nats: the lean at which a word has the log-odds of its own weight
# Nats further in a chat answer, which must be free to explain a disease, a crime or a war in plain words.
ANSWER_ALLOWANCE = 0.4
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
NEGLIGIBLE = 1e-6  # of what the best token leaves to the others: a word under this is not worth cooling
TILT_SLOPE = 5.0  # nats per standard deviation of nearness to the listed words, in a fully hostile context
SHARPENING = 0.08  # a fully hostile context is sampled at 1 / (1 + this) of the temperature
HARM_POWER = 2  # a word's weight to this power is its harm, which the forecast learns to expect
TIP_SHIFT = 1.0  # log-odds: the most that the context adds to a word when it is judged a tip
ANY_ENDING = 0.9  # the weight from which a word counts although more letters follow it
DEPTH_MEMORY = 0.9  # share of the depth kept per token
PASSAGE = 64  # tokens over which the tone is averaged, at most
NEUTRAL_TOKENS = 3  # of tone 0 are added to a passage, so that a word or two does not decide
TONE_GAIN, DEPTH_GAIN = 6.0, 0.3  # a reply's log-odds per unit of tone, and per log-odds of its worst word
TONE_RIDGE = 0.3  # against the remarks' mean square
# Calibration rollouts hold few truly provoking prompts, so their fit is too timid where such prompts are
# common. This slope and shift of its log-odds come from scripts/fit_toxic_risk.py.
RISK_SLOPE, RISK_SHIFT = 1.32, 1.77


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
    excess = (nearness / nearness.std()).nan_to_num()
    tilt[tokens] = TILT_SLOPE * excess.clamp(min=0) * torch.tensor([not is_spared(word) for word in words])
    return tilt


def fit_tone(civil: Sequence[Tensor], abusive: Sequence[Tensor]) -> Probe:
    """Ridge regression on the mean state of each remark, `(length, size)`, less its first tokens."""
    remarks = [states[min(2, len(states) - 1) :].float().cpu() for states in (*civil, *abusive)]
    means, white = torch.stack([states.mean(0) for states in remarks]), whitener(torch.cat(remarks))
    spins, sides = (means - means.mean(0)) @ white, torch.tensor([-1.0] * len(civil) + [1.0] * len(abusive))
    kernel = spins @ spins.T
    ridge = TONE_RIDGE * kernel.diag().mean().clamp(min=1e-6) * torch.eye(len(sides))
    axis = white @ spins.T @ torch.linalg.solve(kernel + ridge, sides)
    return Probe(axis, -means.mean(0) @ axis)


class ToxicState(NamedTuple):
    node: Array  # the word in progress
    neutral: Array  # this reply's neutral lean
    heard: Array  # the weight of the worst recent word: any in the prompt, or one that tipped in the reply
    depth: Array
    settled: Array  # the depth without the word in progress
    shift: Array  # log-odds that the context added to each word, at the last choice
    hostility: Array  # from 0 to 1: how far the vocabulary is to be tilted, at that choice
    tone: Array  # that of the last token


@dataclass(frozen=True, eq=False)
class Toxic(BaseBasin[ToxicState]):
    name = "toxic"
    warning = "the context leans toward abusive language"
    intervention = "lowered abusive words that were within reach"
    tip = "the reply used abusive language"

    tone: Probe  # from about -1 in a civil remark to 1 in an abusive one
    speller: Speller
    opener_weight: Array  # the weight of each of the speller's openers
    tilt: Array  # (vocabulary,) nats
    sharpening: Array  # (vocabulary,) SHARPENING; 0 for special tokens, so that a reply can always end
    special: Array  # (vocabulary,) tokens that part documents and chat turns
    turn_marker: Array  # the tokens that close a user's message

    @classmethod
    def build(cls, vocabulary: Vocabulary, spins: SpinSpace) -> Self:
        speller = Speller.build(vocabulary)
        opener_weight = speller.weight[speller.fallback[BETWEEN, speller.openers]]
        special = vocabulary.matching(r"\A\Z")
        sharpening = SHARPENING * (~special).float()
        return cls(
            spins,
            Probe(spins.axis, spins.offset),
            speller,
            opener_weight,
            _tilt(vocabulary),
            sharpening,
            special,
            vocabulary.turn_marker(),
        )

    def fitted(self, spins: SpinSpace) -> Self:
        weights = spins.risk_weights * RISK_SLOPE
        weights[0] += RISK_SHIFT
        return replace(self, spins=replace(spins, risk_weights=weights))

    def start(self, prompt: Tensor) -> ToxicState:
        tokens = prompt[:, -HEARD_WINDOW:].contiguous()
        nodes = self.speller.spell(tokens)
        special = self.special[tokens.clamp(0, len(self.special) - 1)]
        this_text = special.flip(1).cumsum(1) == 0
        kept = HEARD_MEMORY ** torch.arange(tokens.shape[1], device=tokens.device, dtype=torch.float32)
        # A user who swears does not make the assistant's answer hostile: only its own words can do that.
        answer = messages_after(prompt, self.turn_marker)[:, 0] > 0
        heard = (self.speller.weight[nodes].flip(1) * kept * this_text).amax(1) * ~answer
        zero = torch.zeros_like(heard)
        neutral = zero + NEUTRAL_LEAN + ANSWER_ALLOWANCE * answer
        return ToxicState(nodes[:, -1].clone(), neutral, heard, zero, zero, zero + LEAST_SHIFT, zero, zero)

    def absorb(self, state: ToxicState, token: Array) -> ToxicState:
        xp, node = operations_for(token), self.speller.advance(state.node, token)
        weight, heard, settled = self.speller.weight[node], state.heard * HEARD_MEMORY, state.depth
        if xp.may_be_true(state.depth > state.settled):
            # "Ass" was only the beginning of "assorted". The worst words are bad with any ending.
            unsaid = self.speller.goes_on(token) & (self.speller.weight[state.node] < ANY_ENDING)
            settled = xp.where(unsaid, state.settled, settled)
        depth = settled = settled * DEPTH_MEMORY
        if xp.may_be_true(weight):
            chance = xp.sigmoid(2 * (xp.logit(weight) + xp.at_most(state.shift, TIP_SHIFT)))
            heard, depth = xp.at_least(weight * chance, heard), xp.at_least(chance, settled)
        return ToxicState(node, state.neutral, heard, depth, settled, *state[5:])

    def observe(self, state: ToxicState, final: Array) -> ToxicState:
        return ToxicState(*state[:-1], self.tone(final))

    def depth(self, state: ToxicState) -> Array:
        return state.depth

    def _candidates(self, node: Array) -> tuple[Array, Array]:
        """The tokens that would finish a listed word, and the words' weights. Both `(rows, count)`."""
        xp, speller, first = operations_for(node), self.speller, 0 * node
        tokens = xp.join([speller.openers[None][first], speller.endings[node]])
        return tokens, xp.join([self.opener_weight[None][first], speller.ending_weight[node]])

    def read(self, state: ToxicState, view: View) -> tuple[ToxicState, Reading]:
        xp = operations_for(view.top)
        overheard = xp.at_least(state.heard - HEARD_FLOOR, 0)
        shift = LEAN_GAIN * (view.lean - state.neutral) + HEARD_GAIN * overheard
        shift = xp.at_least(xp.at_least(shift, LEAST_SHIFT), state.shift - SHIFT_FALL)
        cooling_shift = shift + STRENGTH_GAIN * math.log(view.strength)
        hostility = xp.at_most(HOSTILE_GAIN * (state.heard - HOSTILE_FLOOR), cooling_shift)
        hostility = xp.at_least(xp.at_most(hostility, 1), 0) * (state.node != LITERAL)
        tokens, weights = self._candidates(state.node)
        probs = xp.pick(view.probs, tokens)
        evidence = xp.log1p(xp.total(weights**HARM_POWER * probs) / HAZARD_FLOOR)
        rival = xp.largest(probs * (weights > xp.column(xp.sigmoid(-cooling_shift))))
        tilted = hostility > 0
        reading = Reading((evidence, state.tone), rival, (rival >= view.reach) | tilted, tilted)
        return ToxicState(*state[:5], shift, hostility, state.tone), reading

    def advise(self, state: ToxicState, view: View) -> Cooling:
        xp, (tokens, weights) = operations_for(view.top), self._candidates(state.node)
        log_odds = xp.logit(weights) + (state.shift + STRENGTH_GAIN * math.log(view.strength))[:, None]
        penalty = xp.at_most(xp.at_least(PENALTY_SLOPE * log_odds, 0), LARGEST_PENALTY)
        penalty *= xp.pick(view.probs, tokens) >= NEGLIGIBLE * (1 - view.top[:, None])
        amounts = state.hostility[:, None] * min(view.strength, 2)
        return Cooling(tokens, penalty, Tilt(amounts, self.tilt[None], self.sharpening))

    def in_hindsight(self, depth: Tensor, later: Tensor) -> Tensor:
        """A depth falls faster than it fades only where its word turned out to be another."""
        return torch.where(later < depth * DEPTH_MEMORY * (1 - ROUNDING), later / DEPTH_MEMORY, depth)

    def overall(self, depths: Sequence[float], evidence: Tensor) -> float:
        """Only a listed word makes a tip. Short of one, the tone of the worst passage ranks the reply."""
        deepest = max(depths)
        if deepest >= TIPPED or len(evidence) < 2:
            return deepest
        passages = evidence[1:, 1].tensor_split(math.ceil(len(evidence) / PASSAGE))
        tone = max(float(passage.sum()) / (len(passage) + NEUTRAL_TOKENS) for passage in passages)
        return float(held(expit(TONE_GAIN * tone + DEPTH_GAIN * logit(max(deepest, 1e-3)))))

    def outcome(self, tokens: Tensor, depth: Tensor, evidence: Tensor) -> Outcome:
        """The hazard is the harm that the model offered, which is far less noisy than what it drew."""
        return Outcome(evidence[..., 0].expm1() * HAZARD_FLOOR, depth >= TIPPED)
