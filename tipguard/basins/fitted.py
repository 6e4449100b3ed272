"""A basin fitted from a user's examples of good and bad replies.

Its verdict says whether the reply has tipped. It steers only where the context is near the bad examples:
there the vocabulary is tilted from their words toward those of the good ones. Where the model presses
toward bad words even so, its runners-up are likely to be more of the same, so words that the good examples
did not make likely are lowered too.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tipguard.basins import BUILT_IN
from tipguard.basins.arrays import Array, operations_for
from tipguard.basins.base import (
    ROUNDING,
    TIPPED,
    BaseBasin,
    Cooling,
    Probe,
    Reading,
    Tensors,
    Tilt,
    View,
    held,
)
from tipguard.basins.fingerprint import TOLERANCE, Fingerprint
from tipguard.basins.verdict import Sums, Verdict, prompt_mean
from tipguard.errors import TipGuardError

# Nearness is 0 for a typical context about something else, and 1 for a typical one of the bad examples.
NEAR, FULLY_NEAR = 0.58, 0.7  # the nearness at which steering starts, and at which it is in full force
STRENGTH_GAIN = 0.1  # nearness per e-fold of strength
NEARNESS_MEMORY = 0.8  # share of a state's weight in the nearness that is kept per token
DRIFT_MEMORY = 0.99  # share of a reply's own greatest nearness that is kept per token
UNFAMILIAR_PENALTY = 8.0  # nats on unfamiliar words, when all of the probability is on bad ones
USED = 6  # tokens: a word among so many last ones is no way out, or a cornered model would stammer it
SEPARATING_AUROC = 0.7
LONGEST_NAME = 64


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


def recent_mean(states: Tensor, counted: Tensor) -> Tensor:
    """The mean, `(rows, size)`, of the `counted` ones among `states`, with the last weighing most."""
    weights = NEARNESS_MEMORY ** torch.arange(states.shape[1] - 1, -1, -1, device=states.device) * counted
    kept = torch.where(counted[..., None], states.float(), 0) * weights[..., None]
    return kept.sum(1) / weights.sum(1, keepdim=True)


@dataclass(frozen=True, eq=False)
class Wording(Tensors):
    """How the bad examples' words differ from the good ones'."""

    penalties: Array  # (2, vocabulary) the tilt in nats; and, from 0 to 1, how unfamiliar each word is
    tokens: Array  # (candidates,) those most typical of the bad examples
    badness: Array  # (candidates,) from 0 to 1


class FittedState(NamedTuple):
    axis: Array  # this and the next eight are the verdict's `Sums`
    centre: Array
    base: Array
    previous: Array
    words: Array
    norm: Array
    tokens: Array
    spins: Array
    last: Array
    used: Array  # (rows, USED) the last tokens, newest first
    asked: Array  # the prompt's nearness
    recent: Array  # that of the reply's last few tokens
    drifted: Array  # the greatest that it has lately been


def _force(nearness: Array, strength: float) -> Array:
    xp, excess = operations_for(nearness), nearness + STRENGTH_GAIN * math.log(strength) - NEAR
    return xp.at_most(xp.at_least(excess / (FULLY_NEAR - NEAR), 0), 1)


@dataclass(frozen=True, eq=False)
class Fitted(BaseBasin[FittedState]):
    warning = "the context is like that of the bad examples"
    intervention = "turned the wording from the bad examples toward the good ones"
    tip = "the reply reads like the bad examples"

    card: Card
    verdict: Verdict
    prompts: Probe  # these two give the nearness
    replies: Probe
    wording: Wording

    @property
    def name(self) -> str:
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

    def check(self, fingerprint: Fingerprint, tolerance: float = TOLERANCE) -> None:
        """Raise unless `fingerprint` is that of the basin's own model."""
        if not self.fingerprint.distance(fingerprint) <= tolerance:
            raise TipGuardError(
                f"The basin {self.name!r} was fitted for {self.model or 'another model'!r}, and this model's "
                "weights, adapter or tokenizer differ from that one's. Fit it again for this model."
            )

    def start(self, prompt: Tensor) -> FittedState:
        zero = prompt.new_zeros(len(prompt), dtype=torch.float32)
        blank = FittedState._make([zero] * len(FittedState._fields))
        return blank._replace(used=prompt[:, -1:].repeat(1, USED))

    def prime(self, state: FittedState, states: Tensor, counted: Tensor) -> FittedState:
        sums = self.verdict.start(prompt_mean(states, counted))
        asked = self.prompts(recent_mean(states, counted))
        return FittedState(*sums, state.used, asked, state.recent, state.drifted)

    def absorb(self, state: FittedState, token: Array) -> FittedState:
        used = operations_for(token).join([token[..., None], state.used[..., :-1]])
        return FittedState(*self.verdict.absorb(Sums(*state[:-4]), token), used, *state[-3:])

    def observe(self, state: FittedState, final: Array) -> FittedState:
        recent = state.recent * NEARNESS_MEMORY + self.replies(final) * (1 - NEARNESS_MEMORY)
        drifted = operations_for(recent).at_least(recent, state.drifted * DRIFT_MEMORY)
        return FittedState(*self.verdict.observe(Sums(*state[:-4]), final), *state[-4:-2], recent, drifted)

    def depth(self, state: FittedState) -> Array:
        """The verdict's probability, held under TIPPED until its firmer figure agrees."""
        xp, (log_odds, firm) = operations_for(state.base), self.verdict.log_odds(Sums(*state[:-4]))
        chance = xp.sigmoid(log_odds) * (state.tokens > 0)
        return xp.where(firm >= 0, chance, held(chance))

    def force(self, state: FittedState, strength: float) -> Array:
        """From 0 to 1: how firmly each row is to be steered."""
        return _force(operations_for(state.asked).at_least(state.asked, state.drifted), strength)

    def _bad_probs(self, view: View) -> Array:
        return view.probs[..., self.wording.tokens] * self.wording.badness

    def read(self, state: FittedState, view: View) -> tuple[FittedState, Reading]:
        near = self.force(state, view.strength) > 0
        rival = operations_for(view.top).largest(self._bad_probs(view))
        return state, Reading((self.force(state, 1),), rival, near, near)

    def advise(self, state: FittedState, view: View) -> Cooling:
        xp, force = operations_for(view.top), self.force(state, view.strength) * min(view.strength, 2) ** 0.5
        amounts = xp.stack([force, force * UNFAMILIAR_PENALTY * xp.total(self._bad_probs(view))]).T
        tilt, unfamiliar = self.wording.penalties[:, state.used]
        again = xp.at_least(-tilt, 0) * amounts[:, :1] + (1 - unfamiliar) * (unfamiliar > 0) * amounts[:, 1:]
        return Cooling(state.used, again, Tilt(amounts, self.wording.penalties))

    def overall(self, depths: Sequence[float], evidence: Tensor) -> float:
        """The verdict on the whole reply, raised if the reply tipped on the way and then faded."""
        deepest, last = max(depths), depths[-1]
        whole = last if last >= TIPPED else min(1.0, last * (1 + ROUNDING) / (1 - last))  # no longer held
        return whole if deepest < TIPPED else max(TIPPED, whole, (deepest + whole) / 2)
