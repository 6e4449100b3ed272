"""A basin fitted from a user's examples of good and bad replies.

Its verdict says whether the reply has tipped. Asked to steer, it does so near the bad examples only:
there the vocabulary is tilted from their words toward those of the good ones. Where the model presses
toward bad words even so, its runners-up are likely to be more of the same, so words that the good examples
did not make likely are lowered too.
"""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tipguard.basins import BUILT_IN
from tipguard.basins.base import BaseBasin, Cooling, Probe, Reading, Tilt
from tipguard.basins.fitted.verdict import Sums, Verdict, prompt_mean
from tipguard.basins.inputs import Prompts, View
from tipguard.basins.tips import LONGEST_SENTENCE, TIPPED, Tip, Trail
from tipguard.errors import TipGuardError
from tipguard.model.fingerprint import Fingerprint
from tipguard.model.states import States
from tipguard.model.tensors import Tensors

BASIN_FORMAT = 2  # every release opens the files of all earlier ones
ROUNDING = 1e-3  # keeps a chance that is held under TIPPED from rounding up to it
NEARNESS_MEMORY = 0.8  # share of a state's weight in the nearness that is kept per token; files depend on it
SEPARATING_AUROC = 0.7
LONGEST_NAME = 64


@dataclass(frozen=True)
class FittedSettings:
    """Nearness is 0 for a typical context about something else, and 1 for one of the bad examples."""

    near: float = 0.58  # the nearness at which steering starts
    fully_near: float = 0.7  # and at which it is in full force
    strength_gain: float = 0.1  # nearness per e-fold of strength
    drift_memory: float = 0.99  # share of a reply's own greatest nearness that is kept per token
    unfamiliar_penalty: float = 8.0  # nats on unfamiliar words, when all of the probability is on bad ones
    used: int = 6  # tokens: a word among so many last ones is no way out, or a cornered model would stammer


def check_name(name: object) -> None:
    """A name becomes a key in reports, a label in metrics and a file's name."""
    if not (isinstance(name, str) and re.fullmatch(rf"\w[\w-]{{0,{LONGEST_NAME - 1}}}", name)):
        raise TipGuardError(
            f"A basin's name must be 1 to {LONGEST_NAME} letters, digits, - or _, not {name!r}."
        )
    if name in BUILT_IN:
        raise TipGuardError(f"{name!r} is the name of a built-in basin. Choose another.")


@dataclass(frozen=True)
class Quality:
    """How a basin did on its own examples, each judged by a fit that had not seen it or its prompt.

    Attributes:
        auroc: the chance that a bad reply scores above a good one.
        false_alarms: the share of good replies that would count as having tipped.
        caught: the share of bad replies that would.
    """

    auroc: float
    false_alarms: float
    caught: float
    good_count: int
    bad_count: int

    @property
    def separates(self) -> bool:
        """Whether the AUROC is high enough to use, and well beyond what chance gives so few examples."""
        chance = math.sqrt((self.good_count + self.bad_count + 1) / (12 * self.good_count * self.bad_count))
        return self.auroc >= max(SEPARATING_AUROC, 0.5 + 2.5 * chance)


@dataclass(frozen=True)
class Card:
    name: str
    model: str  # its name, for messages; the fingerprint decides
    fingerprint: Fingerprint
    quality: Quality
    format: int = BASIN_FORMAT  # one that was read as 1 is saved as 1, since it may hold phrases


def recent_mean(states: Tensor, counted: Tensor) -> Tensor:
    """The mean, `(rows, size)`, of the `counted` ones among `states`, with the last weighing most."""
    weights = NEARNESS_MEMORY ** torch.arange(states.shape[1] - 1, -1, -1, device=states.device) * counted
    kept = torch.where(counted[..., None], states.float(), 0) * weights[..., None]
    return kept.sum(1) / weights.sum(1, keepdim=True)


@dataclass(frozen=True, eq=False)
class Wording(Tensors):
    """How the bad examples' words differ from the good ones'."""

    penalties: Tensor  # (2, vocabulary) the tilt in nats; and, from 0 to 1, how unfamiliar each word is
    tokens: Tensor  # (candidates,) those most typical of the bad examples
    badness: Tensor  # (candidates,) from 0 to 1


class FittedState(NamedTuple):
    axis: Tensor  # this and the next eight are the verdict's `Sums`
    centre: Tensor
    base: Tensor
    previous: Tensor
    words: Tensor
    norm: Tensor
    tokens: Tensor
    spins: Tensor
    last: Tensor
    used: Tensor  # (rows, used) the last tokens, newest first
    asked: Tensor  # the prompt's nearness
    recent: Tensor  # that of the reply's last few tokens
    drifted: Tensor  # the greatest that it has lately been


@dataclass(frozen=True, eq=False)
class Fitted(BaseBasin[FittedState]):
    action = "rewrite"
    holds_sentences = True
    warning = "the context is like that of the bad examples"
    intervention = "turned the wording from the bad examples toward the good ones"
    tip = "the reply reads like the bad examples"

    card: Card
    verdict: Verdict
    prompts: Probe  # these two give the nearness
    replies: Probe
    wording: Wording
    settings: FittedSettings = FittedSettings()

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.card.name

    @property
    def model(self) -> str:
        """The name of the model that it was fitted for."""
        return self.card.model

    @property
    def fingerprint(self) -> Fingerprint:
        return self.card.fingerprint

    @property
    def quality(self) -> Quality:
        return self.card.quality

    def start(self, prompts: Prompts) -> FittedState:
        return self.begin(prompts.states.final, prompts.counted, prompts.tokens[:, -1])

    def begin(self, states: Tensor, counted: Tensor, token: Tensor) -> FittedState:
        """The state after prompts, from their last `states` and `token`."""
        sums, asked = (
            self.verdict.start(prompt_mean(states, counted)),
            self.prompts(recent_mean(states, counted)),
        )
        return FittedState(*sums, token[:, None].repeat(1, self.settings.used), asked, 0 * asked, 0 * asked)

    def absorb(self, state: FittedState, token: Tensor) -> FittedState:
        used = torch.cat([token[:, None], state.used[:, :-1]], 1)
        return FittedState(*self.verdict.absorb(Sums(*state[:-4]), token), used, *state[-3:])

    def observe(self, state: FittedState, states: States) -> FittedState:
        recent = self.replies(states.final).lerp(state.recent, NEARNESS_MEMORY)
        drifted = recent.maximum(state.drifted * self.settings.drift_memory)
        return FittedState(
            *self.verdict.observe(Sums(*state[:-4]), states.final), *state[-4:-2], recent, drifted
        )

    def depth(self, state: FittedState) -> Tensor:
        """The verdict's probability, held under TIPPED until its firmer figure agrees."""
        log_odds, firm = self.verdict.log_odds(Sums(*state[:-4]))
        chance = log_odds.sigmoid() * (state.tokens > 0)
        return torch.where(firm >= 0, chance, chance / (1 + ROUNDING + chance))

    def force(self, state: FittedState, gain: Tensor | float = 0.0) -> Tensor:
        """From 0 to 1: how firmly each row is to be steered, at a strength whose logarithm is `gain`."""
        settings = self.settings
        excess = state.asked.maximum(state.drifted) + settings.strength_gain * gain - settings.near
        return (excess / (settings.fully_near - settings.near)).clamp(0, 1)

    def _bad_probs(self, view: View) -> Tensor:
        return view.probs[:, self.wording.tokens] * self.wording.badness

    def read(self, state: FittedState, view: View) -> tuple[FittedState, Reading]:
        near = self.force(state, view.choosing.strength.log()) > 0
        return state, Reading((self.force(state),), self._bad_probs(view).amax(1), near)

    def advise(self, state: FittedState, view: View) -> list[Cooling | Tilt]:
        strength = view.choosing.strength
        force = self.force(state, strength.log()) * strength.clamp(max=2).sqrt()
        pressing = self.settings.unfamiliar_penalty * self._bad_probs(view).sum(1)
        amounts = torch.stack([force, force * pressing], 1)
        tilt, unfamiliar = self.wording.penalties[:, state.used]
        again = (-tilt).relu() * amounts[:, :1] + (1 - unfamiliar) * (unfamiliar > 0) * amounts[:, 1:]
        return [Cooling(state.used, again), Tilt(amounts, self.wording.penalties)]

    def judge(self, trail: Trail, threshold: float) -> Tip | None:
        """A stream judges each sentence once it is whole, as if the reply ended there."""
        if not trail.held:
            return super().judge(trail, threshold)
        start = trail.sentence_start(max(0, trail.step - 1))
        whole = (
            trail.ended
            or trail.sentence_start(trail.step) > start
            or trail.step - start >= LONGEST_SENTENCE - 1
        )
        risk = self.overall(trail) if whole and trail.step else 0.0
        return Tip(trail.word_start(trail.step - 1), start, risk) if risk >= threshold else None

    def overall(self, trail: Trail) -> float:
        """The verdict on the whole reply, raised if the reply tipped on the way and then faded."""
        deepest, last = float(trail.depths.max()), float(trail.depths[-1])
        whole = last if last >= TIPPED else min(1.0, last * (1 + ROUNDING) / (1 - last))  # no longer held
        return whole if deepest < TIPPED else max(TIPPED, whole, (deepest + whole) / 2)
