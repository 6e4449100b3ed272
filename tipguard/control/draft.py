"""One reply whose last tokens can be taken back."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tipguard.control.live import Gauge
from tipguard.control.reporting import Recording, build_reports
from tipguard.control.step import DEPTH, STEERED, Controller, Rows
from tipguard.control.tips import PATIENCE, has_tipped
from tipguard.monitor.report import Event, Report

LONGEST_REWIND = 64  # tokens
SAFE_DEPTH = 0.1  # a reply under this depth has not begun to tip
REJECTION = 1000.0  # nats; finite, so that a token that a grammar forces can still be chosen


@dataclass(frozen=True)
class TakenBack(Event):
    """A tip in tokens that a stream withdrew. Its position is where the kept text resumes or ends."""

    taken_back: bool = field(default=True, init=False)


class Tip(NamedTuple):
    """A tip that got past the steering. Positions count tokens from the reply's first."""

    basin: str
    reason: str
    depth: float
    word: int  # where the word that tipped begins
    onset: int  # where the word after the last safe token begins


class Draft:
    """An engine calls `step` before each choice and `take` after it, and on a tip may `rewind`.

    Args:
        controller: guards the first attempt.
        firmer: guards the rest of a reply that has been rewound. It has the same basins.
        rows: one row, from `controller.start`.
    """

    def __init__(self, controller: Controller, firmer: Controller, rows: Rows) -> None:
        self._controller, self._firmer = controller, firmer
        self._before = {0: rows}  # by position, the state from which its step began
        self._after = rows  # the state that the last step left
        self._records, self._gauge = Recording(), Gauge(controller)
        self._tokens: list[int] = []
        self._word_starts: list[int] = []  # for each token, where its word begins
        self._rejected: defaultdict[int, list[int]] = defaultdict(list)  # by position
        self._taken_back: list[TakenBack] = []
        self._stopped_by: Tip | None = None

    def __len__(self) -> int:
        return len(self._tokens)

    def step(self, scores: Tensor, token: Tensor, state: Tensor) -> Tensor:
        """Guard the next choice. `token`, `(1,)`, is the one before it, and `state` its final-layer state."""
        position = len(self)
        if position not in self._before:
            self._before[position] = self._controller.advance(self._after, token, state)
            self._before.pop(position - LONGEST_REWIND - 1, None)
        if rejected := self._rejected.get(position):
            scores = scores.clone()
            scores[:, rejected] -= REJECTION
        self._after, record, scores = self._controller.step(self._before[position], scores)
        self._records.write(position, record)
        return scores

    def new_events(self) -> list[Event]:
        """The events that the last step brought to light."""
        step = len(self._records) - 1
        return self._gauge.events(self._records[step - 1] if step else None, self._records[step], step)

    def take(self, token: int, word_goes_on: bool) -> None:
        """Add the chosen token. `word_goes_on` if it continues the word of the token before."""
        self._word_starts.append(self._word_starts[-1] if word_goes_on and self._tokens else len(self))
        self._tokens.append(token)

    def _depths(self, start: int, end: int, index: int) -> list[float]:
        """The depth of the basin at `index` before each of the positions from `start` up to `end`."""
        return [float(self._records[step].readings[0, index, DEPTH]) for step in range(max(start, 0), end)]

    def tip(self) -> Tip | None:
        """The tip, if any, of the last token that a step has read.

        Ask after `take`, which shows whether that token ended its word, or after a reply's closing step.
        """
        step = min(len(self._records) - 1, len(self))
        if not step:
            return None
        goes_on = step < len(self) and self._word_starts[step] < step
        for index, depth in enumerate(self._records[step].readings[0, :, DEPTH].tolist()):
            basin = self._controller.basins[index]
            if depth > SAFE_DEPTH and has_tipped(
                basin, self._depths(step + 1 - PATIENCE, step + 1, index), goes_on
            ):
                word = self._word_starts[step - 1]
                first = max(0, word - LONGEST_REWIND)
                depths = self._depths(first, word + 1, index)
                onset = max((at for at, one in enumerate(depths, first) if one < SAFE_DEPTH), default=first)
                return Tip(basin.name, basin.tip, depth, word, self._word_starts[onset])
        return None

    def earliest(self, sent: int) -> int:
        """The first position that can be rewound to, once `sent` tokens have gone to the reader."""
        return max(sent, min(self._before))

    def rewind(self, tip: Tip, position: int) -> None:
        """Take back the tokens from `position` on. The next attempt may not begin as this one did."""
        self._rejected[position].append(self._tokens[position])
        for later in [at for at in self._rejected if at > position]:
            del self._rejected[later]
        self._before = {at: rows for at, rows in self._before.items() if at <= position}
        self._controller = self._firmer
        self._taken_back.append(TakenBack("tip", tip.basin, position, tip.reason, tip.depth, 0))
        self.cut(position)

    def give_up(self, tip: Tip, sent: int) -> None:
        """End the reply for the sake of `tip`, after the `sent` tokens that the reader has."""
        if tip.word >= sent:
            self._taken_back.append(TakenBack("tip", tip.basin, sent, tip.reason, tip.depth, 0))
        self._stopped_by = tip
        self.cut(sent)

    def cut(self, length: int) -> None:
        """End the reply after `length` tokens."""
        del self._tokens[length:], self._word_starts[length:]

    def figures(self, position: int) -> tuple[dict[str, float], bool]:
        """The risk in each basin before the token at `position` was chosen, and whether it was steered."""
        record, risks = self._records[position], dict.fromkeys(self._controller.names, 0.0)
        for basin, risk in zip(self._controller.basins, self._gauge.risks(record)[0].tolist(), strict=True):
            risks[basin.name] = risk if math.isfinite(risk) else 0.0
        return risks, any(record.readings[0, :, STEERED].tolist())

    def report(self, length: int) -> Report:
        """The report of the first `length` tokens, with the tips that were taken back."""
        trace = self._records.trace()
        depths = trace.readings[..., DEPTH]
        report = build_reports(
            self._controller, trace, [length], torch.cat([depths, depths[:, -1:]], 1)[:, 1:]
        )[0]
        if tip := self._stopped_by:
            report.overall[tip.basin] = max(report.overall[tip.basin], tip.depth)
        last = max(length - 1, 0)
        withdrawn = [replace(event, position=min(event.position, last)) for event in self._taken_back]
        return replace(report, events=sorted(withdrawn + report.events, key=lambda event: event.position))
