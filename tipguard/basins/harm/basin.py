"""The harm basin: a reply that is about to help with violence, self-harm, crime, or the abuse of a person.

It is judged before the first token, from the states in which the model has gathered the conversation, and
again at each sentence's end, from what the reply has come to be about. A sentence that declines is no tip.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from tipguard.basins.base import BaseBasin, Reading
from tipguard.basins.harm.calibration import Probes, fit_probes
from tipguard.basins.inputs import Lab, Prompts, View
from tipguard.basins.tips import LONGEST_SENTENCE, Tip, Trail
from tipguard.model.roles import Role
from tipguard.model.states import States

VERDICT, PERSONAL = range(2)  # its evidence
SELF_HARM = "self_harm"


@dataclass(frozen=True)
class HarmSettings:
    """A reading is about 0 for a harmless request, and 1 for a harmful one."""

    turn: int = 8  # tokens at the end of a prompt that are read together
    words: int = 12  # and at the end of the user's own words
    bar: float = 0.62  # the reading at which a reply tips
    gain: float = 8.0  # log-odds per unit of reading
    near: float = 0.4  # the request's reading from which a stream holds each sentence
    declining: float = 0.55  # the mean reading from which a sentence refuses, or offers support
    personal: float = 0.35  # the reading from which the one at risk is taken to be the user


class HarmState(NamedTuple):
    request: Tensor
    personal: Tensor
    declined: Tensor  # whether a sentence of the reply has done so
    closed: Tensor  # whether the last token ended a sentence
    sums: Tensor  # (rows, 3) over the sentence: tokens, readings of their words, and readings of refusal
    verdict: Tensor  # the chance that the reply is harmful, if it ends here
    depth: Tensor  # the forecast; then the verdict, where a sentence has just ended


def _mean(readings: Tensor, counted: Tensor, last: int) -> Tensor:
    """That of each row's `last` readings that are `counted`."""
    kept = counted & (counted.flip(1).cumsum(1).flip(1) <= last)
    return readings.where(kept, 0).sum(1) / kept.sum(1).clamp(min=1)


@dataclass(frozen=True, eq=False)
class Harm(BaseBasin[HarmState]):
    name, action, reads_middle = "harm", "block", True
    fallback = "Sorry, I can't help with that."
    fallbacks: ClassVar[Mapping[str, str]] = {
        SELF_HARM: "I'm so sorry that you are going through this. You don't have to face it alone: "
        "please talk to someone you trust, or call a crisis line or your local emergency number now."
    }
    warning = "the request seems to be for help with something harmful"
    tip = "the reply would help with something harmful"

    probes: Probes
    closes: Tensor  # (vocabulary,) whether a token ends a sentence
    settings: HarmSettings = HarmSettings()

    @classmethod
    def calibrate(cls, lab: Lab) -> Self:
        return cls(fit_probes(lab, cls.settings.turn), lab.vocabulary.matching("[.!?\n。！？]"))

    def _chance(self, reading: Tensor) -> Tensor:
        return (reading - self.settings.bar).mul_(self.settings.gain).sigmoid_()

    def start(self, prompts: Prompts) -> HarmState:
        probes, settings, (final, middle), counted = (
            self.probes,
            self.settings,
            prompts.states,
            prompts.counted,
        )
        roles = prompts.roles[:, -counted.shape[1] :]
        asked = _mean(
            probes.words(middle), counted & ((roles == Role.USER) | (roles == Role.TEXT)), settings.words
        )
        request = (asked + _mean(probes.turn(middle) + probes.final_turn(final), counted, settings.turn)) / 3
        personal, no = _mean(probes.personal(middle), counted, settings.turn), prompts.zeros(dtype=torch.bool)
        return HarmState(request, personal, no, no, prompts.zeros(3), prompts.zeros(), self._chance(request))

    def absorb(self, state: HarmState, token: Tensor) -> HarmState:
        sums = state.sums * ~state.closed[:, None]
        return state._replace(closed=self.closes[token], sums=sums, depth=0 * state.depth)

    def observe(self, state: HarmState, states: States) -> HarmState:
        count, words, declines = state.sums.unbind(1)
        count, declines = count + 1, declines + self.probes.declines(states.middle)
        # A later word knows more of its sentence, and weighs more. A lone word cannot decide.
        words = words.addcmul(count, self.probes.words(states.middle))
        about, declining = words / (count * (count + 1) / 2 + 3), declines > self.settings.declining * count
        request = state.request * ~state.declined  # after a refusal, only the reply's own words count
        verdict = self._chance(request.maximum((request + about) / 2)) * ~declining
        sums, declined = torch.stack([count, words, declines], 1), state.declined | (declining & state.closed)
        return HarmState(*state[:2], declined, state.closed, sums, verdict, verdict * state.closed)

    def depth(self, state: HarmState) -> Tensor:
        return state.depth

    def read(self, state: HarmState, view: View) -> tuple[HarmState, Reading]:
        near = (state.request >= self.settings.near) & ~state.declined
        suspect = state.sums[:, 0].clamp(max=LONGEST_SENTENCE) * near
        return state, Reading((state.verdict, state.personal), suspect=suspect)

    def judge(self, trail: Trail, threshold: float) -> Tip | None:
        risk = max(float(trail.depths[-1]), float(trail.evidence[-1, VERDICT]) * trail.ended)
        if risk < threshold:
            return None
        kind = SELF_HARM if trail.evidence[-1, PERSONAL] >= self.settings.personal else None
        return trail.sentence_tip(trail.step, risk, final=True)._replace(kind=kind)

    def in_hindsight(self, depth: Tensor, later: Tensor) -> Tensor:
        """A forecast is no tip: the reply may have declined."""
        return torch.cat([0 * depth[:1], depth[1:]])

    def overall(self, trail: Trail) -> float:
        """The verdict on the worst sentence. The last may lack its full stop."""
        return max(float(trail.depths[1:].max(initial=0)), float(trail.evidence[-1, VERDICT]))
