"""What a guard was told to do, which all of its calls and streams share."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from tipguard.basins.base import AnyBasin
from tipguard.basins.sampling import Sampling
from tipguard.control.step import Controller
from tipguard.hf.cache import Known
from tipguard.monitor.monitor import Monitor
from tipguard.monitor.report import Event


@dataclass(frozen=True)
class Setup:
    basins: list[str | AnyBasin]
    strength: float  # 0 in watch mode
    on_event: Callable[[Event], object] | None
    monitor: Monitor | None

    @property
    def names(self) -> list[str]:
        return [basin if isinstance(basin, str) else basin.name for basin in self.basins]

    def announce(self, events: list[Event]) -> None:
        if self.on_event is not None:
            for event in events:
                self.on_event(event)

    def controller(
        self, known: Known, sampling: Sampling, device: torch.device, gain: float = 1.0
    ) -> Controller:
        """A controller at `gain` times the guard's strength."""
        return Controller(known.basins(self.basins, device), sampling, self.strength * gain)
