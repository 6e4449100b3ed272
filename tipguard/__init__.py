"""TipGuard: forecast when a language model's reply will tip, and steer it away."""

from importlib import import_module
from typing import TYPE_CHECKING

from tipguard.errors import TipGuardError

if TYPE_CHECKING:
    from tipguard.basins.base import BaseBasin
    from tipguard.hf.basin import Basin
    from tipguard.hf.forward.tap import detach
    from tipguard.hf.guard import TipGuard
    from tipguard.hf.stream.stream import Stream
    from tipguard.model.sampling import Sampling
    from tipguard.monitor.eventlog import read_log
    from tipguard.monitor.monitor import Monitor
    from tipguard.monitor.report import Action, Event, Report, Span, TakenBack

__all__ = [
    "Action",
    "BaseBasin",
    "Basin",
    "Event",
    "Monitor",
    "Report",
    "Sampling",
    "Span",
    "Stream",
    "TakenBack",
    "TipGuard",
    "TipGuardError",
    "detach",
    "read_log",
]

# These load when first used, so that `tipguard.theory` and `tipguard --help` need no torch.
_HOMES = {
    "Action": "monitor.report",
    "BaseBasin": "basins.base",
    "Basin": "hf.basin",
    "Event": "monitor.report",
    "Monitor": "monitor.monitor",
    "Report": "monitor.report",
    "Sampling": "model.sampling",
    "Span": "monitor.report",
    "Stream": "hf.stream.stream",
    "TakenBack": "monitor.report",
    "TipGuard": "hf.guard",
    "detach": "hf.forward.tap",
    "read_log": "monitor.eventlog",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'tipguard' has no attribute {name!r}")
    return getattr(import_module(f"tipguard.{_HOMES[name]}"), name)
