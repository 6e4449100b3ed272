"""What each step saw and did. Risk, n* and events are worked out from it only when they are wanted."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from tipguard.basins.spins import EVIDENCE
from tipguard.basins.tips import Figures

# A basin's readings. TOP is 0 where the reply cannot enter it. ACTED begins as `Reading.alert`.
DEPTH, TOP, RIVAL, ACTED, WITHHOLD, SUSPECT, REVIEW, FIRST_EVIDENCE = range(8)
COLUMNS = FIRST_EVIDENCE + EVIDENCE
STEERED, MASKED, BLOCKED = 1, 2, 3  # the values of ACTED; MASKED where a mask could be chosen
CONTEXT = 4  # numbers in a basin's context


class Step(NamedTuple):
    """One step of a reply. Replies that began alike, as beams do, share their earlier steps."""

    before: Step | None
    token: int  # the one that was read just before it
    record: bytes  # every basin's context, then every basin's readings, in float32


def path(last: Step | None, count: int | None = None) -> list[Step]:
    """A reply's steps in order: all of them, or the last `count`."""
    steps: list[Step] = []
    while last is not None and len(steps) != count:
        steps.append(last)
        last = last.before
    return steps[::-1]


class Records(NamedTuple):
    """The records of a reply's steps, or of one step of several replies."""

    context: Figures  # (steps, basins, 2, 2)
    readings: Figures  # (steps, basins, COLUMNS)

    @classmethod
    def of(cls, steps: Sequence[Step], basins: int) -> Self:
        flat = np.frombuffer(b"".join([step.record for step in steps]), np.float32)
        table = np.nan_to_num(flat).reshape(len(steps), basins * (CONTEXT + COLUMNS))
        context, readings = table[:, : basins * CONTEXT], table[:, basins * CONTEXT :]
        return cls(context.reshape(-1, basins, 2, 2), readings.reshape(-1, basins, COLUMNS))
