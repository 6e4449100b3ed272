"""The interface that every basin answers. All arrays are batched, with one row per reply first."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from tipguard.basins.arrays import Array, as_batch, operations_for
from tipguard.basins.sampling import Sampling

EVIDENCE = 4  # numbers that a basin may add to its forecast at each step
HAZARD_FLOOR = 1e-3  # chance per token, under which hazards are not told apart
TIPPED = 0.5  # the depth from which a reply counts as having tipped
ROUNDING = 1e-3  # keeps what is `held` from rounding up to TIPPED

State = TypeVar("State", bound=tuple[Array, ...])


def saturating(ratio: Array) -> Array:
    """A depth that rises from 0 and passes TIPPED, steeply, where `ratio` passes 1."""
    odds = ratio**4
    return odds / (1 + odds)


def held(chance: Array) -> Array:
    """A chance that is too weak a ground for a tip: about the same when small, and always under TIPPED."""
    return chance / (1 + ROUNDING + chance)


@dataclass(frozen=True, eq=False)
class Tensors:
    """A value whose fields are tensors, further such values, or plain ones."""

    def map(self, convert: Callable[[Tensor], Array]) -> Self:
        """This value with each of its tensors converted."""
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        nested = {name: part.map(convert) for name, part in parts.items() if isinstance(part, Tensors)}
        own = {name: convert(part) for name, part in parts.items() if isinstance(part, Tensor)}
        return replace(self, **nested, **own)

    def to(self, device: torch.device) -> Self:
        return self.map(lambda tensor: tensor.to(device))


@dataclass(frozen=True, eq=False)
class Probe(Tensors):
    """A linear function of final-layer states."""

    axis: Array  # (state size,)
    offset: Array  # ()

    def __call__(self, states: Array) -> Array:
        return operations_for(states).total(states * self.axis) + self.offset


@dataclass(frozen=True, eq=False)
class SpinSpace(Tensors):
    """The line from a basin's good spin to its bad one, and the forecast that is fitted along it.

    A final-layer state h has the spin `h·axis + offset`. Its unit is the nat: it estimates
    ln(1 + hazard / HAZARD_FLOOR), where the hazard is the chance per token of entering the basin soon.
    """

    axis: Tensor  # (state size,)
    offset: Tensor  # ()
    attention: Tensor  # (2,) inverse attention temperatures of the good spin and of the bad spin
    risk_weights: Tensor  # (2 + EVIDENCE,) from [1, lean, *evidence] to the log-odds of a tip
    origin: Tensor  # () the spin at which a context favours the good and the bad spin equally
    drift_weights: Tensor  # (1 + EVIDENCE,) from [1, *evidence] to the log of Eq. 1's denominator

    @classmethod
    def blank(cls, size: int) -> Self:
        """The space of a basin that is yet to be fitted: every spin is 0."""
        return cls(*(torch.zeros(shape).float() for shape in (size, (), 2, 2 + EVIDENCE, (), 1 + EVIDENCE)))


class View(NamedTuple):
    """What a basin may look at before a token is chosen."""

    probs: Array  # (rows, vocabulary) the next token's distribution at temperature 1
    top: Array  # (rows,) its largest probability
    reach: Array  # (rows,) the probability that a token needs for a real chance of being chosen
    lean: Array  # (rows,) the context's spin, as this basin's bad spin attends to it
    sampling: Sampling
    strength: float  # above 0
    steering: bool  # whether the basin's advice will be followed

    def batched(self) -> "View":
        """The view of a lone row, with its batch axis back."""
        probs, top, reach, lean = map(as_batch, self[:4])
        return self._replace(probs=probs, top=top, reach=reach, lean=lean)


class Reading(NamedTuple):
    """What a basin saw. Each array is `(rows,)`."""

    evidence: tuple[Array, ...]  # at most EVIDENCE
    rival: Array  # the probability of the best bad token
    alert: Array  # whether the basin has advice for this row
    tilted: Array | None = None  # true where that advice holds a tilt, which costs more to follow


class Tilt(NamedTuple):
    """Penalties over the whole vocabulary."""

    amounts: Array  # (rows, tables) a factor on each of the following; the first is 0 only if all are
    penalties: Array  # (tables, vocabulary) nats
    sharpening: Array | None = None  # (vocabulary,) nats per nat under the best token; by the first amount


class Cooling(NamedTuple):
    """Advice to lower tokens, by penalties in nats that are 0 or more."""

    tokens: Array  # (rows, candidates)
    penalty: Array  # (rows, candidates)
    tilt: Tilt | None = None


class Annealing(NamedTuple):
    """Advice to sample the alerted rows at temperature 1, and to cool that distribution's tail too."""

    tail: float  # nats under the best token at which the tail begins
    slope: Array  # (vocabulary,) nats of penalty for each nat further down


class Outcome(NamedTuple):
    """What became of unguarded replies, to fit the forecast on. Both tensors are `(rows, steps)`."""

    hazard: Tensor  # the chance that the step's token is in the basin
    onset: Tensor  # true at each token where bad text begins


@dataclass(frozen=True, eq=False)
class BaseBasin(Tensors, ABC, Generic[State]):
    """One way for a reply to go bad, for one model.

    A basin is a constant. What it knows of each reply is a `State`, a named tuple of arrays of bounded
    size that is never changed in place, so that an engine can reorder rows or return to an earlier step.
    `start`, `prime` and `outcome` take tensors. The methods that run for every token are in `Operations`,
    and all but `advise` must also work on a lone row that has no batch axis.
    """

    warning: ClassVar[str]  # the reasons that its three kinds of event give
    intervention: ClassVar[str]
    tip: ClassVar[str]

    spins: SpinSpace

    @property
    @abstractmethod
    def name(self) -> str:
        """The basin's key in reports."""

    def fitted(self, spins: SpinSpace) -> Self:
        """This basin in the spin space that was fitted for it."""
        return replace(self, spins=spins)

    def possible(self, sampling: Sampling) -> bool:
        """Whether a reply sampled this way can enter the basin. If not, the basin costs nothing."""
        return True

    @abstractmethod
    def start(self, prompt: Tensor) -> State:
        """The state before a reply. `prompt` is `(rows, length)` token ids, with -1 for padding."""

    def prime(self, state: State, states: Tensor, counted: Tensor) -> State:
        """The state given the prompt's last `states`, `(rows, length, size)`, where `counted`."""
        return state

    @abstractmethod
    def absorb(self, state: State, token: Array) -> State:
        """The state after `token`, `(rows,)`, was chosen."""

    def observe(self, state: State, final: Array) -> State:
        """The state after the model read that token, and gave the `final`-layer state, `(rows, size)`."""
        return state

    @abstractmethod
    def depth(self, state: State) -> Array:
        """The probability, `(rows,)`, that the reply is in the basin now."""

    @abstractmethod
    def read(self, state: State, view: View) -> tuple[State, Reading]:
        """Look at the coming choice. This runs for every token, so it must be cheap."""

    @abstractmethod
    def advise(self, state: State, view: View) -> Cooling | Annealing:
        """How to steer. This runs only on steps where some basin is on alert."""

    def in_hindsight(self, depth: Tensor, later: Tensor) -> Tensor:
        """What `depth` really was, given the depth one token `later`."""
        return depth

    def overall(self, depths: Sequence[float], evidence: Tensor) -> float:
        """The probability that a whole reply has tipped.

        Args:
            depths: at the start, and after each token.
            evidence: `(tokens, EVIDENCE)`, from before each token.
        """
        return max(depths)

    def outcome(self, tokens: Tensor, depth: Tensor, evidence: Tensor) -> Outcome:
        """Label replies from their tokens, the depth after each, and the evidence before each."""
        return Outcome((depth >= TIPPED).float(), depth >= TIPPED)


AnyBasin = BaseBasin[Any]
