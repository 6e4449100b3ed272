"""Risks and events as each step is made, at a cost that every step can bear."""

import torch

from tipguard.basins.arrays import Array, operations_on
from tipguard.basins.base import TIPPED
from tipguard.control.forecast import risk
from tipguard.control.reporting import WARNING_RISK, latest_events
from tipguard.control.step import DEPTH, FIRST_EVIDENCE, STEERED, Controller, Record
from tipguard.monitor.report import Event

ROUNDING = 1e-3  # of a risk: far more than `Gauge.risks` can differ from a report's


class Gauge:
    """Reads one controller's records in the arrays that they come in, all basins at once."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        if weights := [basin.spins.risk_weights for basin in controller.basins]:
            self._weights = operations_on(weights[0].device).view(torch.stack(weights))

    def risks(self, record: Record) -> Array:
        """`forecast.risk`, `(rows, basins)`, for the controller's `basins`."""
        if not self._controller.basins:
            return record.readings[..., DEPTH]
        evidence, depth = record.readings[..., FIRST_EVIDENCE:], record.readings[..., DEPTH]
        return risk(self._weights, record.context, evidence, depth)

    def _is_quiet(self, before: Record, record: Record) -> bool:
        """Whether nothing can have begun between two steps."""
        old, new = before.readings, record.readings
        quiet = (new[..., STEERED] <= old[..., STEERED]) & (
            (new[..., DEPTH] < TIPPED) | (old[..., DEPTH] >= TIPPED)
        )
        low = self.risks(record) < WARNING_RISK - ROUNDING
        if (quiet & low).all():
            return True
        return bool((quiet & (low | (self.risks(before) > WARNING_RISK + ROUNDING))).all())

    def events(self, before: Record | None, record: Record, step: int) -> list[Event]:
        """`latest_events`, which is slow, and so is asked only where there may be some."""
        if before is not None and self._is_quiet(before, record):
            return []
        return latest_events(self._controller, before, record, step)
