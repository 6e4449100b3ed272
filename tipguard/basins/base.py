"""The interface that every basin answers. All tensors are batched, with one row per reply first."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

from torch import Tensor

from tipguard.basins.inputs import Lab, Prompts, View
from tipguard.basins.spins import Outcome, SpinSpace
from tipguard.basins.tips import TIPPED, Tip, Trail
from tipguard.errors import TipGuardError
from tipguard.model.fingerprint import Fingerprint
from tipguard.model.sampling import Sampling
from tipguard.model.states import States
from tipguard.model.tensors import Tensors
from tipguard.monitor.report import Span

type ActionName = Literal["watch", "steer", "rewrite", "block"]

PENALTY = 30.0  # nats that rule a token out; finite, so that a grammar can still force it


def saturating(ratio: Tensor) -> Tensor:
    """A depth that rises from 0 and passes TIPPED, steeply, where `ratio` passes 1."""
    odds = ratio**4
    return odds / (1 + odds)


@dataclass(frozen=True, eq=False)
class Probe(Tensors):
    """A linear function of states."""

    axis: Tensor  # (size,)
    offset: Tensor  # ()

    def __call__(self, states: Tensor) -> Tensor:
        return states @ self.axis + self.offset


@dataclass(frozen=True, eq=False)
class Scaled(Tensors):
    """A probe of standardised states of length 1, so that no outsized or unfamiliar state decides."""

    centre: Tensor  # (size,)
    scale: Tensor  # (size,)
    probe: Probe

    def __call__(self, states: Tensor) -> Tensor:
        scaled = (states - self.centre).div_(self.scale)
        return (scaled @ self.probe.axis).div_(scaled.norm(dim=-1).add_(1e-6)).add_(self.probe.offset)


class Reading(NamedTuple):
    """What a basin saw of the coming choice. Each tensor is `(rows,)`, and what is left out is 0."""

    evidence: tuple[Tensor, ...] = ()  # at most EVIDENCE figures, for the forecast and for `Trail`
    rival: Tensor | None = None  # the probability of the best bad token
    alert: Tensor | None = None  # whether the basin has advice for this row
    withhold: Tensor | None = None  # whether the reply must not go on as the model means it to
    suspect: Tensor | None = None  # how many of the last tokens may yet prove bad, and so wait in a stream
    review: Tensor | None = None  # whether to ask `judge` at this step, however low the depth is


class Cooling(NamedTuple):
    """Advice to lower tokens, by penalties in nats that are 0 or more."""

    tokens: Tensor  # (rows, candidates)
    penalty: Tensor  # (rows, candidates)


class Tilt(NamedTuple):
    """Advice to lower the whole vocabulary."""

    amounts: Tensor  # (rows, tables) a factor on each of the following; the first is 0 only if all are
    penalties: Tensor  # (tables, vocabulary) nats


class Annealing(NamedTuple):
    """Advice to cool the tail of the alerted rows' distributions, as a lower temperature would."""

    tail: Tensor  # (rows,) nats under the best token at which the tail begins; infinite for none
    slope: Tensor  # (vocabulary,) nats of penalty for each nat further down


class Mask(NamedTuple):
    """Advice to give the chance of some tokens to others that visibly withhold them, and so to no word."""

    tokens: Tensor  # (rows, candidates), padded with -1
    masks: Tensor  # (rows, candidates) what stands in for each


class Ban(NamedTuple):
    """Advice to rule tokens out. It alone is followed under `rewrite` and `block` too."""

    tokens: Tensor  # (rows, candidates), padded with -1


type Advice = Cooling | Tilt | Annealing | Mask | Ban


@dataclass(frozen=True, eq=False)
class BaseBasin[State: tuple[Any, ...]](Tensors, ABC):
    """One way for a reply to go bad, for one model.

    A basin is a constant: a frozen dataclass of tensors, with its tuned constants in one `settings` field.
    What it knows of each reply is a `State`, a named tuple that is never changed in place, so that replies
    can change places, join and return to an earlier step. Each part of a state has a row for each reply: a
    tensor, or else a list. Where the tensors of two batches differ in length, zeros are added at the end.

    Only `start` and `depth` must be written. For each token, `absorb`, `observe`, `read` and `depth` run in
    that order, on the model's device, and must not wait for it.

    Attributes:
        spins: its forecast. With none, its risk is its depth, and n* is never finite before a tip.
        final_fit: set on a basin that reads the middle layer: the same basin, for engines without that.
    """

    name: ClassVar[str]  # its key in reports and policies
    action: ClassVar[ActionName] = "steer"  # where a policy names none
    fallback: ClassVar[str] = "Sorry, I can't continue with that."  # likewise
    fallbacks: ClassVar[Mapping[str, str]] = {}  # for kinds of tip that need their own
    reads_middle: ClassVar[bool] = False  # if so, `calibrate` runs twice: with that layer and without
    learns_from_rollouts: ClassVar[bool] = False  # whether `spins` are fitted on the model's own replies
    holds_sentences: ClassVar[bool] = False  # whether a stream waits for each to be judged, under any action
    # The reasons that its three kinds of event give.
    warning: ClassVar[str] = "the reply is heading into the basin"
    intervention: ClassVar[str] = "lowered the tokens that lead into the basin"
    tip: ClassVar[str] = "the reply has entered the basin"

    spins: SpinSpace | None = field(default=None, kw_only=True)
    final_fit: Self | None = field(default=None, kw_only=True)

    @classmethod
    def calibrate(cls, lab: Lab) -> Self:
        """The basin for the lab's model, on the CPU. It runs when a policy first names the class."""
        raise TipGuardError(f"{cls.__name__} has no `calibrate`. Write one, or give an instance of it.")

    def outcome(self, tokens: Tensor, depth: Tensor, evidence: Tensor) -> Outcome:
        """Label rollouts from their tokens, the depth after each, and the evidence before each."""
        return Outcome((depth >= TIPPED).float(), depth >= TIPPED)

    def forecasting(self, spins: SpinSpace) -> Self:
        """This basin with the forecast that was fitted on those labels."""
        return replace(self, spins=spins)

    @property
    def fingerprint(self) -> Fingerprint | None:
        """That of the one model which it may guard, if it travels apart from its model."""
        return None

    def possible(self, sampling: Sampling) -> bool:
        """Whether a reply sampled this way can enter the basin. While none can, the basin costs nothing."""
        return True

    @abstractmethod
    def start(self, prompts: Prompts) -> State:
        """The state before a reply."""

    def absorb(self, state: State, token: Tensor) -> State:
        """The state after `token`, `(rows,)`, was chosen. A reply's last token may get no `observe`."""
        return state

    def observe(self, state: State, states: States) -> State:
        """The state after the model read that token, and gave these `states`, each `(rows, size)`."""
        return state

    def read(self, state: State, view: View) -> tuple[State, Reading]:
        """Look at the coming choice."""
        return state, Reading()

    @abstractmethod
    def depth(self, state: State) -> Tensor:
        """The probability, `(rows,)`, that the reply is in the basin now."""

    def advise(self, state: State, view: View) -> Sequence[Advice]:
        """How to act. It is asked only on steps where some basin is on alert, and for every row."""
        return ()

    def judge(self, trail: Trail, threshold: float) -> Tip | None:
        """Whether one reply has tipped, and from where.

        It is asked where the depth has reached the threshold, where a `Reading` asks for it, and under
        `rewrite` and `block` where the reply may end. In a stream it is asked at every token, and at the end.
        """
        if trail.withheld:
            return trail.tip(first=trail.step - trail.suspect, final=True)
        return trail.tip() if trail.depths[-1] >= threshold else None

    def in_hindsight(self, depth: Tensor, later: Tensor) -> Tensor:
        """What `depth` really was, given the depth one token `later`. It is for reports."""
        return depth

    def overall(self, trail: Trail) -> float:
        """The probability that a whole reply has tipped."""
        return float(trail.depths.max())

    def spans(self, trail: Trail, threshold: float) -> list[Span]:
        """The parts of a reply that are at fault, where a basin can name them."""
        return []


type AnyBasin = BaseBasin[Any]
