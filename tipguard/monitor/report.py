"""What the guard saw and did in one reply. It holds no text, but for the passage of a `Span`."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

type EventKind = Literal["warning", "intervention", "tip"]
type ActionKind = Literal["steer", "mask", "rewrite", "block"]
ACTION_WORDS = {"steer": "steered", "mask": "masked", "rewrite": "rewritten", "block": "blocked"}


@dataclass(frozen=True)
class Event:
    """Something that began at one token of a reply.

    Attributes:
        kind: `warning` when risk rises past one half, `intervention` when the guard starts to change the
            scores, `tip` when the reply has entered the basin.
        basin: the basin's name.
        position: the token's index in the reply, from 0.
        reason: what happened, in words.
        risk: the basin's risk at that token.
        row: the reply's row in the batch.
    """

    kind: EventKind
    basin: str
    position: int
    reason: str
    risk: float
    row: int


@dataclass(frozen=True)
class TakenBack(Event):
    """A tip or a near miss in tokens that were withdrawn. Its position is where the kept text resumes."""

    taken_back: bool = field(default=True, init=False)


@dataclass(frozen=True)
class Action:
    """Something that the guard did to a reply.

    Attributes:
        kind: `steer` where it began to change the scores, `mask` where it hid a word, `rewrite` where it had
            the model write again, `block` where it ended the reply.
        basin: the basin for whose sake it did so.
        position: the index in the reply of the first token that it concerns.
    """

    kind: ActionKind
    basin: str
    position: int


@dataclass(frozen=True)
class Span:
    """A part of a reply that its source does not support.

    Attributes:
        basin: the basin that found it.
        start, end: its range of characters in the reply.
        risk: the probability that its sentence is unsupported.
        passage: the nearest one in the source, less the policy's secrets; empty if none is near.
        taken_back: whether a stream withheld it. The range is then in the text as it was first written.
    """

    basin: str
    start: int
    end: int
    risk: float
    passage: str
    taken_back: bool = False


@dataclass(frozen=True)
class Report:
    """One reply. Each dict is keyed by basin; each list has one value per token, from before it was chosen.

    Attributes:
        risk: the probability that the reply, left alone, is in the basin now or within 20 tokens.
        n_star: Eq. 1, the tokens left until the tip: 0 inside the basin, `inf` when no tip is ahead.
        gap: nats by which the best token leads the best bad one: 0 if it is bad, `inf` if none is.
        steered: whether the guard changed the scores for the basin's sake.
        overall: one probability that the reply as a whole has tipped.
        events: in order of position.
        actions: likewise. A reply with none is the model's own.
        layers: the fit that was used: `middle` if it reads that layer beside the final one, or else `final`.
        spans: what the reply says that its source does not, in order.
        delivered: `overall` for the text that the reader got, which leaves out a tip that was withheld.
        delivered_bad: the basins in which that reaches the threshold.
    """

    risk: dict[str, list[float]]
    n_star: dict[str, list[float]]
    gap: dict[str, list[float]]
    steered: dict[str, list[bool]]
    overall: dict[str, float]
    events: list[Event]
    actions: list[Action] = field(default_factory=list)
    layers: dict[str, str] = field(default_factory=dict)
    spans: list[Span] = field(default_factory=list)
    delivered: dict[str, float] = field(default_factory=dict)
    delivered_bad: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """The report as strict JSON values: `inf` becomes `None`."""
        values = asdict(self)
        for name in ("n_star", "gap"):
            for basin, series in values[name].items():
                values[name][basin] = [value if math.isfinite(value) else None for value in series]
        return values


def token_count(report: Report) -> int:
    """The length of the reply."""
    return max(map(len, report.risk.values()), default=0)
