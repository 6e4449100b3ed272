"""Turning the records of steps into reports and events."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tipguard.basins.arrays import Array, operations_for
from tipguard.basins.base import TIPPED, AnyBasin
from tipguard.control.forecast import n_star, risk
from tipguard.control.memory import Tape
from tipguard.control.step import DEPTH, FIRST_EVIDENCE, RIVAL, STEERED, TOP, Controller, Record
from tipguard.monitor.report import Event, EventKind, Report

WARNING_RISK = 0.5
KINDS: tuple[EventKind, ...] = ("warning", "intervention", "tip")


class Trace(NamedTuple):
    """Records over time, on the CPU."""

    context: Tensor  # (rows, steps, basins, 2, 2)
    readings: Tensor  # (rows, steps, basins, columns)

    @classmethod
    def of(cls, records: Sequence[Record]) -> "Trace":
        return cls.of_steps(operations_for(parts[0]).stack(parts) for parts in zip(*records, strict=True))

    @classmethod
    def of_steps(cls, stacked: Iterable[Array]) -> "Trace":
        return cls(*(torch.as_tensor(part).cpu().float().transpose(0, 1).nan_to_num() for part in stacked))

    def inputs(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        """The context, evidence and depth of the basin at `index`."""
        readings = self.readings[:, :, index]
        return self.context[:, :, index], readings[..., FIRST_EVIDENCE:], readings[..., DEPTH]


class Recording:
    """The records of a batch of replies, step by step."""

    def __init__(self) -> None:
        self._tapes = Tape(), Tape()

    def write(self, step: int, record: Record) -> None:
        for tape, part in zip(self._tapes, record, strict=True):
            tape.write(step, part)

    def __len__(self) -> int:
        return len(self._tapes[0])

    def __getitem__(self, step: int) -> Record:
        return Record(*(tape[step] for tape in self._tapes))

    def trace(self) -> Trace:
        return Trace.of_steps(tape[:] for tape in self._tapes)


def _events(basin: AnyBasin, risks: Tensor, steered: Tensor, depth: Tensor, start: int) -> Iterator[Event]:
    """An event wherever something begins. The tensors are `(rows, steps)`, from the position `start`."""
    for kind, holds in zip(KINDS, (risks >= WARNING_RISK, steered > 0, depth >= TIPPED), strict=True):
        begins = holds.clone()
        begins[:, 1:] &= ~holds[:, :-1]
        for row, step in begins.nonzero().tolist():
            step -= kind == "tip"  # a step's depth is that of the token before it
            yield Event(kind, basin.name, start + step, getattr(basin, kind), float(risks[row, step]), row)


def _seen_at(event: Event) -> int:
    return event.position + (event.kind == "tip")


def _in_order(events: list[Event]) -> list[Event]:
    return sorted(events, key=lambda event: (event.position, KINDS.index(event.kind)))


def latest_events(controller: Controller, before: Record | None, record: Record, step: int) -> list[Event]:
    """The events that `record`, of the given step, brought to light. The first step has none `before` it."""
    trace, start = Trace.of([record] if before is None else [before, record]), max(0, step - 1)
    events: list[Event] = []
    for index, basin in enumerate(controller.basins):
        inputs = trace.inputs(index)
        risks = risk(basin.spins.risk_weights.cpu(), *inputs)
        events += _events(basin, risks, trace.readings[:, :, index, STEERED], inputs[2], start)
    return _in_order([event for event in events if _seen_at(event) == step])


def _quiet_report(names: Sequence[str], length: int) -> Report:
    """The report of basins that the reply cannot enter."""

    def series(value: Any) -> dict[str, list[Any]]:
        return {name: [value] * length for name in names}

    overall = dict.fromkeys(names, 0.0)
    return Report(series(0.0), series(math.inf), series(math.inf), series(False), overall, [])


def _depths(basin: AnyBasin, before: Tensor, after: Tensor | None, lengths: Sequence[int]) -> Tensor:
    """The depth at the start and after each token that is known, each revised by the next."""
    depth = before if after is None else torch.cat([before[:, :1], after], 1)
    followed = torch.arange(1, depth.shape[1]) < torch.tensor(lengths)[:, None] + (after is not None)
    revised = torch.where(followed, basin.in_hindsight(depth[:, :-1], depth[:, 1:]), depth[:, :-1])
    return torch.cat([revised, depth[:, -1:]], 1)


def build_reports(
    controller: Controller, trace: Trace, lengths: Sequence[int], depths_after: Tensor | None = None
) -> list[Report]:
    """One report for each row of `trace`.

    Args:
        lengths: the number of tokens in each reply.
        depths_after: `(rows, steps, basins)`, the depth after each step's token, if the last is known.
    """
    reports = [_quiet_report(controller.names, length) for length in lengths]
    for index, basin in enumerate(controller.basins):
        spins, inputs = basin.spins.to(trace.context.device), trace.inputs(index)
        readings, depth, risks = trace.readings[:, :, index], inputs[2], risk(spins.risk_weights, *inputs)
        depth = _depths(basin, depth, None if depths_after is None else depths_after[..., index], lengths)
        gap = (readings[..., TOP] / readings[..., RIVAL]).log().nan_to_num(math.inf, math.inf)
        series = (risks, n_star(spins, *inputs), gap, readings[..., STEERED] > 0, depth)
        for report, length, evidence, *values, depths in zip(
            reports, lengths, inputs[1], *(s.tolist() for s in series), strict=True
        ):
            for field, value in zip(
                (report.risk, report.n_star, report.gap, report.steered), values, strict=True
            ):
                field[basin.name] = value[:length]
            report.overall[basin.name] = basin.overall(depths[: length + 1], evidence[:length])
        for event in _events(basin, risks, readings[..., STEERED], depth, 0):
            if event.position < lengths[event.row]:
                reports[event.row].events.append(event)
        for row, (report, length) in enumerate(zip(reports, lengths, strict=True)):
            # Some replies show what they are only once they are whole.
            if length and report.overall[basin.name] >= TIPPED > depth[row, : length + 1].max():
                last = report.risk[basin.name][-1]
                report.events.append(Event("tip", basin.name, length - 1, basin.tip, last, row))
    for report in reports:
        report.events[:] = _in_order(report.events)
    return reports
