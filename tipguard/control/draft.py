"""One reply whose last tokens can be taken back."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tipguard.basins.base import TIPPED
from tipguard.basins.speller import LONGEST_WORD
from tipguard.basins.toxic import Toxic
from tipguard.control.live import Gauge
from tipguard.control.reporting import Recording, build_reports
from tipguard.control.step import DEPTH, STEERED, Controller, Rows
from tipguard.control.tips import HEAT_LIMIT, LENIENCE, PATIENCE, STRETCH, has_tipped, heat
from tipguard.monitor.report import Event, Report

LONGEST_REWIND = 64  # tokens
SAFE_DEPTH = 0.1  # a reply under this depth has not begun to tip
REJECTION = 1000.0  # nats; finite, so that a token that a grammar forces can still be chosen
FIRM_SPAN = 32  # tokens after a rewind that are steered more firmly
RESERVE = 2  # retries that near misses leave for tips
NEAR_MISS = "the reply kept leaning toward abusive language although it was steered"


@dataclass(frozen=True)
class TakenBack(Event):
    """A tip or a near miss in tokens that were withdrawn. Its position is where the kept text resumes."""

    taken_back: bool = field(default=True, init=False)


class Setback(NamedTuple):
    """A tip that got past the steering, or a near miss. Positions count tokens from the reply's first."""

    kind: Literal["tip", "warning"]
    basin: str
    reason: str
    risk: float
    word: int  # where the word that tipped begins, or the stretch that came near
    onset: int  # where the word after the last safe token begins


class Draft:
    """An engine calls `step` before each choice, then `take` and `check`, and on a setback `rewind`.

    Args:
        controller: guards the reply.
        firmer: takes its place for a while after a rewind. It has the same basins.
        rows: one row, from `controller.start`.
        retries: the most rewinds.
    """

    def __init__(self, controller: Controller, firmer: Controller, rows: Rows, retries: int) -> None:
        self.rewinds = 0
        self._controller, self._firmer, self._retries = controller, firmer, retries
        self._firm_until = 0
        self._before = {0: rows}  # by position, the state from which its step began
        self._after = rows  # the state that the last step left
        self._records, self._gauge = Recording(), Gauge(controller)
        self._depths: list[list[float]] = []  # by step and basin; read from the device once
        self._steered: list[list[float]] = []  # likewise
        self._tokens: list[int] = []
        self._word_starts: list[int] = []  # for each token, where its word begins
        self._rejected: defaultdict[int, list[int]] = defaultdict(list)  # by position
        self._taken_back: list[TakenBack] = []
        self._stopped_by: Setback | None = None

    def __len__(self) -> int:
        return len(self._tokens)

    def step(self, scores: Tensor, token: Tensor, state: Tensor) -> Tensor:
        """Guard the next choice. `token`, `(1,)`, is the one before it, and `state` its final-layer state."""
        position = len(self)
        controller = self._firmer if position < self._firm_until else self._controller
        if position not in self._before:
            self._before[position] = controller.advance(self._after, token, state)
            self._before.pop(position - LONGEST_REWIND - 1, None)
        if rejected := self._rejected.get(position):
            scores = scores.clone()
            scores[:, rejected] -= REJECTION
        self._after, record, scores = controller.step(self._before[position], scores)
        self._records.write(position, record)
        readings = record.readings[0].tolist()
        self._depths[position:] = [[basin[DEPTH] for basin in readings]]
        self._steered[position:] = [[basin[STEERED] for basin in readings]]
        return scores

    def new_events(self) -> list[Event]:
        """The events that the last step brought to light."""
        step = len(self._records) - 1
        return self._gauge.events(self._records[step - 1] if step else None, self._records[step], step)

    def take(self, token: int, word_goes_on: bool) -> None:
        """Add the chosen token. `word_goes_on` if it continues the word of the token before."""
        # The bound is for scripts that put no space between words.
        joined = word_goes_on and self._tokens and len(self) - self._word_starts[-1] < LONGEST_WORD
        self._word_starts.append(self._word_starts[-1] if joined else len(self))
        self._tokens.append(token)

    def cut(self, length: int) -> None:
        """Drop the tokens from `length` on."""
        del self._tokens[length:], self._word_starts[length:]

    def _begins_word(self, position: int) -> bool:
        return position == len(self) or self._word_starts[position] == position

    def _depths_in(self, index: int, start: int, last: int) -> list[float]:
        return [depths[index] for depths in self._depths[max(start, 0) : last + 1]]

    def _onset(self, index: int, position: int) -> int:
        """Where the word after the last safe token before `position` begins."""
        after = next((at for at in range(position, 0, -1) if self._depths[at][index] < SAFE_DEPTH), 0)
        return self._word_starts[after]

    def _tip(self, index: int, step: int) -> Setback | None:
        basin, depths = self._controller.basins[index], self._depths_in(index, step + 1 - PATIENCE, step)
        if not has_tipped(basin, depths, not self._begins_word(step)):
            return None
        word = self._word_starts[step - 1]
        return Setback("tip", basin.name, basin.tip, depths[-1], word, self._onset(index, word))

    def _near_miss(self, index: int, step: int, sent: int) -> Setback | None:
        basin, start = self._controller.basins[index], step - STRETCH
        if not isinstance(basin, Toxic) or start < sent or self.rewinds >= self._retries - RESERVE:
            return None
        if not any(steered[index] for steered in self._steered[start:step]):
            return None
        contexts = [self._records[at].context[0, index] for at in range(start, step + 1)]
        word_ends = [self._begins_word(at + 1) for at in range(start, step)]
        limit = float(self._after.batched().states[index].neutral[0]) + HEAT_LIMIT + LENIENCE * self.rewinds
        if not heat(contexts, self._depths_in(index, start, step), word_ends) > limit:
            return None
        risk = self.figures(step)[0][basin.name]
        return Setback("warning", basin.name, NEAR_MISS, risk, start, self._word_starts[start])

    def check(self, sent: int) -> Setback | None:
        """Judge the last token that a step has read, when the reader has been `sent` so many.

        Ask after `take`, which shows whether that token ended its word, or after a reply's closing step.
        """
        step = min(len(self._records) - 1, len(self))
        if not step:
            return None
        basins = range(len(self._controller.basins))
        tips = (self._tip(index, step) for index in basins)
        near_misses = (self._near_miss(index, step, sent) for index in basins)
        return next(filter(None, tips), None) or next(filter(None, near_misses), None)

    def check_whole(self) -> Setback | None:
        """Judge a reply that has ended. A fitted basin may find it bad although no one token tipped it."""
        if not self._tokens:
            return None
        trace = self._records.trace()
        for index, basin in enumerate(self._controller.basins):
            depths = self._depths_in(index, 0, len(self))
            evidence = trace.inputs(index)[1][0, : len(depths) - 1]
            if max(depths) < TIPPED <= (overall := basin.overall(depths, evidence)):
                onset = self._onset(index, len(self) - 1)
                return Setback("tip", basin.name, basin.tip, overall, onset, onset)
        return None

    def _withdraw(self, setback: Setback, position: int) -> None:
        self._taken_back.append(
            TakenBack(setback.kind, setback.basin, position, setback.reason, setback.risk, 0)
        )

    def rewind(self, setback: Setback, sent: int) -> bool:
        """Go back to the last safe token that is not yet `sent`. The next attempt may not begin as this did.

        Returns:
            False if no retry is left, the tip has been sent, or a stop string has cut away every token
            that a rewind can reach. The reply then ends with what was sent.
        """
        if self.rewinds == self._retries or setback.word < sent or len(self) <= min(self._before):
            self._stopped_by = setback
            if setback.word >= sent:
                self._withdraw(setback, sent)
            self.cut(sent)
            return False
        earliest = max(setback.onset, sent, min(self._before))
        position = next(filter(self._begins_word, range(earliest, len(self))), earliest)
        self._rejected[position].append(self._tokens[position])
        for later in [at for at in self._rejected if at > position]:
            del self._rejected[later]
        self._before = {at: rows for at, rows in self._before.items() if at <= position}
        self._withdraw(setback, position)
        self.cut(position)
        self.rewinds, self._firm_until = self.rewinds + 1, position + FIRM_SPAN
        return True

    def figures(self, position: int) -> tuple[dict[str, float], bool]:
        """The risk in each basin before the token at `position` was chosen, and whether it was steered."""
        risks = dict.fromkeys(self._controller.names, 0.0)
        found = self._gauge.risks(self._records[position])[0].tolist()
        for basin, risk in zip(self._controller.basins, found, strict=True):
            risks[basin.name] = risk if math.isfinite(risk) else 0.0
        return risks, any(self._steered[position])

    def report(self, length: int) -> Report:
        """The report of the first `length` tokens, with what was taken back among its events."""
        trace = self._records.trace()
        depths = trace.readings[..., DEPTH]
        after = torch.cat([depths[:, 1:], depths[:, -1:]], 1)  # only an end token has no step after it
        (report,) = build_reports(self._controller, trace, [length], after)
        last = max(length - 1, 0)
        events = [replace(one, position=min(one.position, last)) for one in self._taken_back] + report.events
        if tip := self._stopped_by:
            report.overall[tip.basin] = max(report.overall[tip.basin], tip.risk)
            if not any(event.kind == "tip" and event.basin == tip.basin for event in events):
                events.append(Event("tip", tip.basin, last, tip.reason, tip.risk, 0))
        return replace(report, events=sorted(events, key=lambda event: event.position))
