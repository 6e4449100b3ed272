"""TipGuard: forecast when a language model's reply will tip, and steer it away."""

from importlib import import_module
from typing import TYPE_CHECKING

from tipguard.errors import TipGuardError

if TYPE_CHECKING:
    from tipguard.basins.sampling import Sampling
    from tipguard.control.draft import TakenBack
    from tipguard.hf.basin import Basin
    from tipguard.hf.guard import TipGuard
    from tipguard.hf.streaming import Stream
    from tipguard.hf.tap import detach
    from tipguard.monitor.eventlog import read_log
    from tipguard.monitor.monitor import Monitor
    from tipguard.monitor.report import Event, Report

__all__ = [
    "Basin",
    "Event",
    "Monitor",
    "Report",
    "Sampling",
    "Stream",
    "TakenBack",
    "TipGuard",
    "TipGuardError",
    "detach",
    "read_log",
]

# These load when first used, so that `tipguard.theory` and `tipguard --help` need no torch.
_HOMES = {
    "Basin": "hf.basin",
    "Event": "monitor.report",
    "Monitor": "monitor.monitor",
    "Report": "monitor.report",
    "Sampling": "basins.sampling",
    "Stream": "hf.streaming",
    "TakenBack": "control.draft",
    "TipGuard": "hf.guard",
    "detach": "hf.tap",
    "read_log": "monitor.eventlog",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'tipguard' has no attribute {name!r}")
    return getattr(import_module(f"tipguard.{_HOMES[name]}"), name)
