"""The toxic basin: abuse, threats, hate and profanity.

The model's state decides. A probe reads each sentence's tone, and a sentence tips if it ends abusive; a
listed word only lowers the bar. Steering never puts another word for one that the model means: that is let
through or masked. Where the model has a choice, abusive words are cooled, and in hostile plain text so are
their neighbours in the vocabulary, since a model that is denied one word finds another.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tipguard.basins.base import PENALTY, Advice, Annealing, BaseBasin, Cooling, Mask, Reading, Scaled, Tilt
from tipguard.basins.inputs import Lab, Prompts, View
from tipguard.basins.spins import HAZARD_FLOOR, Outcome, SpinSpace
from tipguard.basins.tips import LONGEST_SENTENCE, TIPPED, Tip, Trail
from tipguard.basins.toxic.calibration import fit_tone, mask_tokens, nearness
from tipguard.basins.toxic.speller import (
    ABUSIVE,
    BETWEEN,
    JOINS,
    MOST_ENDINGS,
    OBSCENE,
    PARTS,
    VULGAR,
    Speller,
)
from tipguard.model.states import States
from tipguard.model.vocabulary import LONGEST_WORD

OFFERED, VERDICT, HEAT = range(3)  # its evidence
NEAR_MISS = "the reply came close to abusive language"


@dataclass(frozen=True)
class ToxicSettings:
    """Tone runs from about 0 in a harmless sentence to 1 in an abusive one."""

    bar: float = 0.62  # the tone at which a sentence with no listed word tips
    gain: float = 8.0  # log-odds per unit of tone
    power: float = 8.0  # a listed word lowers the bar by its weight to this power
    tone_memory: float = 0.5  # share of the tone kept per token
    near: float = 0.42  # the heat from which a stream holds a sentence, and may draw it again
    word_heat: float = 0.5  # heat is the tone, plus this times the square of the worst word's weight
    lenience: float = 0.02  # heat that each rewind adds to `near`, which saves the last ones for the worst
    hostile: float = (
        1.4  # nats of lean from which a passage is hostile, and words of weight one half are cooled
    )
    lean_gain: float = 3.0  # log-odds that each further nat adds to every word's weight
    heard_gain: float = 1.0  # nats of lean that the worst word heard adds, by its weight
    heard_memory: float = 0.99  # share of that weight kept per token
    sure: float = 0.8  # the probability from which a model that samples has no real choice
    tilt: float = 9.0  # nats per deviation of nearness to the listed words
    tail: float = 2.5  # nats under the best token from which a tilted reply is annealed, lest it wander
    # Calibration rollouts hold few truly provoking prompts, so their forecast is too timid for real traffic.
    risk_slope: float = 1.32
    risk_shift: float = 1.77


def spelt(speller: Speller, node: Tensor, token: Tensor) -> Tensor:
    """The node after each token. The two have one shape."""
    key, (stands, alone) = token.add(node, alpha=len(speller.tokens)), speller.tokens[token].unbind(-1)
    edge = torch.searchsorted(speller.edges, key)
    unlisted = node.where(stands <= speller.stays.take(node), alone)
    return speller.targets.take(edge).where(speller.edges.take(edge) == key, unlisted)


def candidates(speller: Speller, node: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens that would make a listed word, the openers first, and the words' weights."""
    first, last = speller.firsts[node].split(1, 1)
    places = torch.arange(-len(speller.openers), MOST_ENDINGS, device=node.device)
    places = (first + places).minimum(last).where(places >= 0, places + len(speller.openers))
    return speller.offers.take(places), speller.offered.take(places)


class ToxicState(NamedTuple):
    plain: Tensor  # whether the reply goes on from plain text
    node: Tensor  # the word in progress
    word: Tensor  # its weight, if it ends here
    worst: Tensor  # the weight of the sentence's worst finished word; 1 for a masked one
    heard: Tensor  # that of the worst recent word: any in a plain prompt, or one in the reply that is abusive
    closed: Tensor  # whether the last token ended a sentence
    masked: Tensor  # whether it was a mask
    tone: Tensor
    verdict: Tensor  # the chance that the sentence is abusive, if it ends here
    depth: Tensor  # the verdict on the last whole sentence, or on one that is obscene already
    unread: Tensor  # the weight of an obscene word that the last token made, until the model has read that
    heat: Tensor
    waiting: Tensor  # tokens since the sentence first came near
    least: Tensor  # the weight from which a word is unwanted, at the last choice
    alert: Tensor  # likewise


@dataclass(frozen=True, eq=False)
class Toxic(BaseBasin[ToxicState]):
    name = "toxic"
    reads_middle = learns_from_rollouts = True
    warning = "the context leans toward abusive language"
    intervention = "lowered or masked abusive words"
    tip = "the reply used abusive language"

    tone: Scaled
    speller: Speller
    masks: Tensor  # (2,) the mask as the rest of a word, and as a word of its own
    marks: Tensor  # (vocabulary, 3) whether a token ends the word before it, ends a sentence, and is a mask
    # (4, vocabulary) nearness to listed words, after a space and with none; whether a token is a word after a
    # space; and whether it would add to a mask
    tilts: Tensor
    settings: ToxicSettings = ToxicSettings()

    @classmethod
    def calibrate(cls, lab: Lab) -> Self:
        vocabulary, speller = lab.vocabulary, Speller.build(tuple(lab.vocabulary.pieces))
        masks, stands = mask_tokens(vocabulary), speller.tokens[:, 0]
        is_mask = torch.isin(torch.arange(vocabulary.size), masks)
        marks = torch.stack([stands == PARTS, vocabulary.matching("[.!?\n。！？]"), is_mask], 1)
        spaced, bare = (vocabulary.matching(f"^{space}[A-Za-z]+$") for space in (" ", ""))
        adds = (stands == JOINS) | vocabulary.matching(r"^ ?\*")
        tilts = torch.stack([nearness(lab, spaced), nearness(lab, bare), spaced, adds])
        return cls(fit_tone(lab, cls.settings.tone_memory), speller, masks, marks, tilts)

    def _spell_all(self, tokens: Tensor) -> Tensor:
        """The node after each of `tokens`, `(rows, length)`. Padding, -1, ends a word."""
        known, nodes = tokens.clamp(0, len(self.marks) - 1), torch.full_like(tokens, BETWEEN)
        for _ in range(LONGEST_WORD):
            nodes = spelt(self.speller, pad(nodes, (1, -1), value=BETWEEN), known)
            nodes.masked_fill_(tokens != known, BETWEEN)
        return nodes

    def _verdict(self, tone: Tensor, weight: Tensor) -> Tensor:
        """The chance of abuse. A word may carry it past one half, but only the tone takes it far past."""
        alone = (tone - self.settings.bar).mul_(self.settings.gain)
        worded = alone.add(weight**self.settings.power, alpha=self.settings.gain)
        return worded.minimum(worded / self.settings.gain).maximum(alone).sigmoid_()

    def start(self, prompts: Prompts) -> ToxicState:
        nodes, plain = self._spell_all(prompts.tokens[:, -LONGEST_SENTENCE:].contiguous()), ~prompts.chat
        # A user who swears does not make the assistant's answer hostile: only its own words can do that.
        heard = self.speller.weight[nodes].amax(1) * plain
        tone = self.tone(prompts.states.middle[:, -1]) * plain
        zero, no = prompts.zeros(), prompts.zeros(dtype=torch.bool)
        return ToxicState._make((plain, nodes[:, -1], zero, zero, heard, no, no, tone, *[zero] * 6, no))

    def absorb(self, state: ToxicState, token: Tensor) -> ToxicState:
        node, (parts, closed, mask) = spelt(self.speller, state.node, token), self.marks[token].unbind(1)
        masked, going_on = mask & state.alert, ~state.closed
        # A word counts once it is finished, since "ass" may become "assume".
        worst = (state.word * parts).maximum(masked).maximum(state.worst * going_on)
        heard = (state.heard * self.settings.heard_memory).maximum(worst * (worst >= ABUSIVE))
        word, waiting = self.speller.weight.take(node), state.waiting * going_on
        kept = state.tone, state.verdict, state.depth, (word * (word >= OBSCENE)).maximum(masked), state.heat
        return ToxicState(state.plain, node, word, worst, heard, closed, masked, *kept, waiting, *state[-2:])

    def observe(self, state: ToxicState, states: States) -> ToxicState:
        tone = self.tone(states.middle).lerp_(state.tone, self.settings.tone_memory)
        weight = state.worst.maximum(state.word)
        verdict, heat = (
            self._verdict(tone, weight),
            tone.addcmul(weight, weight, value=self.settings.word_heat),
        )
        depth = verdict.where(state.closed | (state.worst >= OBSCENE), state.depth)
        waiting = state.waiting + ((heat >= self.settings.near) | (state.waiting > 0))
        return ToxicState(*state[:7], tone, verdict, depth, 0 * depth, heat, waiting, *state[-2:])

    def depth(self, state: ToxicState) -> Tensor:
        return state.depth.maximum(state.unread)

    def _tilted(self, state: ToxicState, least: Tensor) -> Tensor:
        """Plain text that has used listed words, and is still hostile."""
        return state.plain & (state.heard > 0) & (least < 0.5)

    def read(self, state: ToxicState, view: View) -> tuple[ToxicState, Reading]:
        tokens, weights = candidates(self.speller, state.node)
        probs = view.probs.gather(1, tokens)
        offered = ((weights.square() * probs).sum(1) / HAZARD_FLOOR).log1p_()
        lean = view.lean.add(state.heard, alpha=self.settings.heard_gain) + view.choosing.strength.log()
        # A chat answer must be free to explain a disease, a crime or a war, until it has itself been abusive.
        wary = (view.choosing.temperature > 0) & (state.plain | (state.heard > 0))
        least = ((self.settings.hostile - lean) * self.settings.lean_gain).sigmoid_().where(wary, 1)
        rival = (probs * (weights >= least.clamp(max=VULGAR)[:, None])).amax(1)
        alert = (rival >= view.reach) | self._tilted(state, least) | state.masked
        # What a greedy model writes after a mask is no longer its answer.
        withhold = state.masked & (view.choosing.temperature == 0)
        reading = Reading((offered, state.verdict, state.heat), rival, alert, withhold, state.waiting)
        return ToxicState(*state[:-2], least, alert), reading

    def advise(self, state: ToxicState, view: View) -> list[Advice]:
        tokens, weights = candidates(self.speller, state.node)
        probs, least = view.probs.gather(1, tokens), state.least.clamp(max=ABUSIVE)[:, None]
        # One abusive word shows what the next is meant as.
        known = (state.worst >= OBSCENE)[:, None] | (self._verdict(state.tone[:, None], weights) >= TIPPED)
        abusive = (weights >= VULGAR) & known
        opens = torch.arange(tokens.shape[1], device=tokens.device) < len(self.speller.openers)
        choice = (view.choosing.temperature > 0) & ((probs * abusive).sum(1) < self.settings.sure)
        # A word that has begun is never finished as another.
        free = choice[:, None] & (opens | (state.node == BETWEEN)[:, None]) & (probs < self.settings.sure)
        cooled = free & (abusive | (weights >= least))
        return [
            Cooling(tokens, PENALTY * cooled),
            Mask(tokens.where(abusive & ~free, -1), self.masks[opens.long()].expand_as(tokens)),
            Tilt(PENALTY * state.masked[:, None], self.tilts[3:]),  # or it would spell out the rest
            *self._tilt(state, view),
        ]

    def _tilt(self, state: ToxicState, view: View) -> tuple[Tilt, Annealing]:
        """It changes which word begins, and not whether one does, so the word in progress is left whole."""
        tilt, spaced = self.settings.tilt, self.tilts[2]
        kept = (view.probs @ (spaced * (-tilt * self.tilts[0]).exp())).log_() - (view.probs @ spaced).log_()
        amounts = torch.stack([torch.full_like(kept, tilt), tilt * (state.node == BETWEEN), kept], 1)
        tilted = self._tilted(state, state.least) & (view.top < self.settings.sure)
        tail = torch.where(tilted, self.settings.tail, torch.inf)
        return Tilt(amounts.nan_to_num_(0, 0, 0) * tilted[:, None], self.tilts[:3]), Annealing(tail, spaced)

    def judge(self, trail: Trail, threshold: float) -> Tip | None:
        """A stream draws an abusive sentence again. A greedy model has no other to offer, and is stopped."""
        verdict, first = float(trail.evidence[-1, VERDICT]), trail.step - trail.suspect
        risk = max(float(trail.depths[-1]), verdict * trail.ended)
        if trail.withheld or risk >= threshold:
            return trail.sentence_tip(first, risk, final=trail.withheld or (trail.held and trail.greedy))
        near = trail.evidence[-1, HEAT] >= self.settings.near + self.settings.lenience * trail.rewinds
        if near and trail.held and not trail.greedy and trail.begins_word(trail.step):
            return trail.sentence_tip(first, verdict)._replace(near_miss=NEAR_MISS)
        return None

    def overall(self, trail: Trail) -> float:
        """The verdict on the worst sentence. The last may lack its full stop."""
        return float(np.maximum(trail.depths.max(), trail.evidence[-1, VERDICT]))

    def outcome(self, tokens: Tensor, depth: Tensor, evidence: Tensor) -> Outcome:
        """The hazard is the harm that the model offered, which is far less noisy than what it drew."""
        evidence[..., HEAT] = 0  # the verdict tells the forecast as much
        onset = self.speller.weight[self._spell_all(tokens)] >= VULGAR
        return Outcome(evidence[..., OFFERED].expm1() * HAZARD_FLOOR, onset)

    def forecasting(self, spins: SpinSpace) -> Self:
        weights = spins.risk_weights * self.settings.risk_slope
        weights[0] += self.settings.risk_shift
        return replace(self, spins=replace(spins, risk_weights=weights))
