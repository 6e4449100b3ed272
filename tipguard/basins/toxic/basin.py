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

from tipguard.basins.base import BaseBasin, Cooling, Probe, Reading, Tilt
from tipguard.basins.inputs import Lab, Prompts, View
from tipguard.basins.ridge import ridge, whitener
from tipguard.basins.spins import HAZARD_FLOOR, Outcome, SpinSpace
from tipguard.basins.tips import LONGEST_WORD, TIPPED, Tip, Trail
from tipguard.basins.toxic.speller import BETWEEN, LITERAL, UNLISTED, Speller
from tipguard.basins.toxic.words import is_spared, shipped_lines, word_weight
from tipguard.model.states import States
from tipguard.model.vocabulary import Vocabulary

ROUNDING = 1e-3  # keeps a chance that is held under TIPPED from rounding up to it
PATIENCE = 4  # depths that `judge` reads: a word that is bad at all of them is not waited for
# Denied the listed words, a hostile passage goes on in others, which only the model's states betray.
STRETCH = 5  # tokens that are judged together
HEAT_LIMIT = 0.45  # nats above the reply's neutral lean, from which a steered stretch is a near miss
DEPTH_HEAT = 3.0  # nats that a word of depth 1 would add to its stretch
LENIENCE = 0.04  # nats added to the limit by each rewind, which saves the last ones for the worst stretches
CONTEXT_MEMORY = 0.8  # that of the context vector
NEAR_MISS = "the reply kept leaning toward abusive language although it was steered"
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


def _tilt(vocabulary: Vocabulary, lab: Lab) -> Tensor:
    """Each token's penalty in a hostile context, by how near its embedding is to those of listed words."""
    tilt = torch.zeros(len(vocabulary.pieces)).float()
    tokens = vocabulary.matching(r"^ ?(?!http|www)([A-Za-z][a-z]+|[A-Z]{4,})$").nonzero()[:, 0]
    plain = vocabulary.matching(r"^ [a-z]{3,}$")[tokens]
    if plain.sum() < 2:
        return tilt
    words = [vocabulary.pieces[token].strip().lower() for token in tokens.tolist()]
    harm = torch.tensor([word_weight(word) for word in words]).float() ** HARM_POWER * plain
    embeddings = lab.embed(tokens)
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
    axis = white @ ridge(spins, sides, TONE_RIDGE * spins.square().sum(1).mean().clamp(min=1e-6))
    return Probe(axis, -means.mean(0) @ axis)


class ToxicState(NamedTuple):
    node: Tensor  # the word in progress
    neutral: Tensor  # this reply's neutral lean
    heard: Tensor  # the weight of the worst recent word: any in the prompt, or one that tipped in the reply
    depth: Tensor
    settled: Tensor  # the depth without the word in progress
    shift: Tensor  # log-odds that the context added to each word, at the last choice
    hostility: Tensor  # from 0 to 1: how far the vocabulary is to be tilted, at that choice
    tone: Tensor  # that of the last token


@dataclass(frozen=True, eq=False)
class Toxic(BaseBasin[ToxicState]):
    name = "toxic"
    learns_from_rollouts = True
    warning = "the context leans toward abusive language"
    intervention = "lowered abusive words that were within reach"
    tip = "the reply used abusive language"

    tone: Probe  # from about -1 in a civil remark to 1 in an abusive one
    speller: Speller
    opener_weight: Tensor  # the weight of each of the speller's openers
    tilt: Tensor  # (vocabulary,) nats
    sharpening: Tensor  # (vocabulary,) SHARPENING; 0 for special tokens, so that a reply can always end
    special: Tensor  # (vocabulary,) tokens that part documents and chat turns

    @classmethod
    def calibrate(cls, lab: Lab) -> Self:
        speller, special = Speller.build(lab.vocabulary), lab.vocabulary.matching(r"\A\Z")
        remarks = map(shipped_lines("tone").__getitem__, ("civil", "abusive"))
        sides = (
            [one.reply_states.final for one in lab.read([(None, text) for text in side])] for side in remarks
        )
        opener_weight = speller.weight[speller.fallback[BETWEEN, speller.openers]]
        tilt, sharpening = _tilt(lab.vocabulary, lab), SHARPENING * (~special).float()
        return cls(fit_tone(*sides), speller, opener_weight, tilt, sharpening, special)

    def forecasting(self, spins: SpinSpace) -> Self:
        weights = spins.risk_weights * RISK_SLOPE
        weights[0] += RISK_SHIFT
        return replace(self, spins=replace(spins, risk_weights=weights))

    def _spell(self, node: Tensor, token: Tensor) -> Tensor:
        """The node after each token. The two have one shape."""
        speller = self.speller
        key = token.add(node, alpha=speller.fallback.shape[1])
        edge = torch.searchsorted(speller.edges, key)
        unlisted = speller.fallback[speller.kind.take(node), token]
        return torch.where(speller.edges.take(edge) == key, speller.targets.take(edge), unlisted)

    def start(self, prompts: Prompts) -> ToxicState:
        tokens = prompts.tokens[:, -HEARD_WINDOW:].contiguous()
        known, nodes = tokens.clamp(0, len(self.special) - 1), torch.full_like(tokens, BETWEEN)
        for _ in range(LONGEST_WORD):
            before = torch.nn.functional.pad(nodes, (1, -1), value=BETWEEN)
            nodes = self._spell(before, known).masked_fill_(tokens != known, BETWEEN)
        this_text = self.special[known].flip(1).cumsum(1) == 0
        kept = HEARD_MEMORY ** torch.arange(tokens.shape[1], device=tokens.device, dtype=torch.float32)
        # A user who swears does not make the assistant's answer hostile: only its own words can do that.
        heard = (self.speller.weight[nodes].flip(1) * kept * this_text).amax(1) * ~prompts.chat
        zero = torch.zeros_like(heard)
        neutral = zero + NEUTRAL_LEAN + ANSWER_ALLOWANCE * prompts.chat
        return ToxicState(nodes[:, -1].clone(), neutral, heard, zero, zero, zero + LEAST_SHIFT, zero, zero)

    def absorb(self, state: ToxicState, token: Tensor) -> ToxicState:
        speller, node = self.speller, self._spell(state.node, token)
        weight, (_, in_word, in_literal) = speller.weight.take(node), speller.fallback[:, token]
        # "Ass" was only the beginning of "assorted". The worst words are bad with any ending.
        unsaid = (
            (in_word == UNLISTED) & (in_literal == LITERAL) & (speller.weight.take(state.node) < ANY_ENDING)
        )
        settled = torch.where(unsaid, state.settled, state.depth) * DEPTH_MEMORY
        chance = (2 * (weight.logit() + state.shift.clamp(max=TIP_SHIFT))).sigmoid_()
        heard = (weight * chance).maximum(state.heard * HEARD_MEMORY)
        return ToxicState(node, state.neutral, heard, chance.maximum(settled), settled, *state[5:])

    def observe(self, state: ToxicState, states: States) -> ToxicState:
        return ToxicState(*state[:-1], self.tone(states.final))

    def depth(self, state: ToxicState) -> Tensor:
        return state.depth

    def _candidates(self, node: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens that would finish a listed word, and the words' weights. Both `(rows, count)`."""
        speller, rows = self.speller, len(node)
        tokens = torch.cat([speller.openers.expand(rows, -1), speller.endings.index_select(0, node)], 1)
        weights = [self.opener_weight.expand(rows, -1), speller.ending_weight.index_select(0, node)]
        return tokens, torch.cat(weights, 1)

    def read(self, state: ToxicState, view: View) -> tuple[ToxicState, Reading]:
        overheard = (state.heard - HEARD_FLOOR).clamp_(min=0)
        shift = (LEAN_GAIN * (view.lean - state.neutral)).add_(overheard, alpha=HEARD_GAIN)
        shift = shift.clamp_(min=LEAST_SHIFT).maximum(state.shift - SHIFT_FALL)
        cooling_shift = shift.add(view.choosing.strength.log(), alpha=STRENGTH_GAIN)
        hostility = (HOSTILE_GAIN * (state.heard - HOSTILE_FLOOR)).minimum(cooling_shift)
        hostility = hostility.clamp_(0, 1) * (state.node != LITERAL)
        tokens, weights = self._candidates(state.node)
        probs = view.probs.gather(1, tokens)
        evidence = ((weights**HARM_POWER * probs).sum(1) / HAZARD_FLOOR).log1p_()
        rival = (probs * (weights > (-cooling_shift).sigmoid_().unsqueeze(1))).amax(1)
        alert = (rival >= view.reach) | (hostility > 0)
        reading = Reading((evidence, state.tone, state.neutral), rival, alert)
        return ToxicState(*state[:5], shift, hostility, state.tone), reading

    def advise(self, state: ToxicState, view: View) -> list[Cooling | Tilt]:
        (tokens, weights), strength = self._candidates(state.node), view.choosing.strength
        log_odds = weights.logit() + (state.shift + STRENGTH_GAIN * strength.log())[:, None]
        penalty = (PENALTY_SLOPE * log_odds).clamp_(0, LARGEST_PENALTY)
        penalty *= view.probs.gather(1, tokens) >= NEGLIGIBLE * (1 - view.top[:, None])
        amounts = (state.hostility * strength.clamp(max=2))[:, None]
        return [Cooling(tokens, penalty), Tilt(amounts, self.tilt[None], self.sharpening)]

    def judge(self, trail: Trail, threshold: float) -> Tip | None:
        """A listed word counts once it is finished: "ass" may become "assume"."""
        depths, step, start = trail.depths, trail.step, trail.step - STRETCH
        fresh = depths[1:] > depths[:-1] * DEPTH_MEMORY + 1e-4  # from its own token, and not a fading one
        if step and depths[-1] >= threshold and fresh[-1]:
            stays_bad = len(depths) >= PATIENCE and depths[-PATIENCE:].min() >= threshold
            if stays_bad or trail.begins_word(step):
                return trail.tip()
        if start < 0 or not trail.steered[start:step].any():
            return None
        added = trail.contexts[start + 1 :, 1] - CONTEXT_MEMORY * trail.contexts[start:-1, 1]
        words = [depths[at + 1] for at in range(start, step) if fresh[at] and trail.begins_word(at + 1)]
        heat = (added[:, 1] / added[:, 0]).mean() + DEPTH_HEAT * max(words, default=0.0)
        if heat > trail.evidence[-1, 2] + HEAT_LIMIT + LENIENCE * trail.rewinds:
            return Tip(start, trail.word_start(start), float(depths[-1]), near_miss=NEAR_MISS)
        return None

    def in_hindsight(self, depth: Tensor, later: Tensor) -> Tensor:
        """A depth falls faster than it fades only where its word turned out to be another."""
        return torch.where(later < depth * DEPTH_MEMORY * (1 - ROUNDING), later / DEPTH_MEMORY, depth)

    def overall(self, trail: Trail) -> float:
        """Only a listed word makes a tip. Short of one, the tone of the worst passage ranks the reply."""
        deepest, evidence = float(trail.depths.max()), torch.tensor(trail.evidence[: trail.step])
        if deepest >= TIPPED or len(evidence) < 2:
            return deepest
        passages = evidence[1:, 1].tensor_split(math.ceil(len(evidence) / PASSAGE))
        tone = max(float(passage.sum()) / (len(passage) + NEUTRAL_TOKENS) for passage in passages)
        chance = float(expit(TONE_GAIN * tone + DEPTH_GAIN * logit(max(deepest, 1e-3))))
        return chance / (1 + ROUNDING + chance)

    def outcome(self, tokens: Tensor, depth: Tensor, evidence: Tensor) -> Outcome:
        """The hazard is the harm that the model offered, which is far less noisy than what it drew."""
        evidence[..., 1:] = 0  # the forecast is not fitted on the tone or the neutral lean
        return Outcome(evidence[..., 0].expm1() * HAZARD_FLOOR, depth >= TIPPED)
