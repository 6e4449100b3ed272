"""`Monitor`, which turns guarded replies into metrics, an event log and log records."""

import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tipguard.errors import TipGuardError
from tipguard.monitor.eventlog import EventLog
from tipguard.monitor.pipeline import Pipeline, Sink, tell_logger
from tipguard.monitor.reply import FinishedReply

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

LOG_BYTES, LOG_BACKUPS = 50 * 2**20, 5
WAIT_SECONDS = 10.0  # that `flush` and `close` wait for a slow sink


class Monitor:
    """Records each guarded reply in Prometheus metrics, the `tipguard` logger and, if asked, an event log.

    The work is done in background threads. A sink that is slow or broken loses events, which
    `tipguard_dropped_events_total` counts, and never delays a reply.

    Args:
        log: the JSON Lines file to append to. Several processes may be given the same one.
        record_text: whether entries hold the prompt and the reply.
        max_bytes: the size at which the log is renamed to `log.1`, and `log.1` to `log.2`.
        backups: how many such files are kept.
        registry: the Prometheus registry. By default the process's own, beside your other metrics.
        sinks: further functions to call with each entry, by a name that labels their dropped events.

    Example:
        >>> guard = TipGuard(model, tokenizer, monitor=Monitor(log="events.jsonl"))
    """

    def __init__(
        self,
        log: str | os.PathLike[str] | None = None,
        *,
        record_text: bool = False,
        max_bytes: int = LOG_BYTES,
        backups: int = LOG_BACKUPS,
        registry: CollectorRegistry | None = None,
        sinks: Mapping[str, Sink] | None = None,
    ) -> None:
        for name, number in (("max_bytes", max_bytes), ("backups", backups)):
            if not isinstance(number, int) or number < 1:
                raise TipGuardError(f"`{name}` must be a whole number of at least 1, not {number!r}.")
        if not isinstance(record_text, bool):
            raise TipGuardError(f"`record_text` must be True or False, not {record_text!r}.")
        if not isinstance(log, str | os.PathLike | None):
            raise TipGuardError(f"`log` must be a file's path, not {log!r}. Pass a function in `sinks`.")
        sinks = {} if sinks is None else sinks
        if not isinstance(sinks, Mapping) or not all(map(callable, sinks.values())):
            raise TipGuardError('`sinks` must map names to functions, as in sinks={"pager": page}.')
        if taken := sorted(sinks.keys() & {"monitor", "logging", "log"}):
            raise TipGuardError(f"The monitor has a sink of its own called {taken[0]!r}. Rename yours.")
        own: dict[str, Sink] = {"logging": tell_logger}
        if log is not None:
            own["log"] = EventLog(Path(log), max_bytes, backups, private=record_text)
        self.wants_text = record_text
        self._again = partial(
            Monitor, log, record_text=record_text, max_bytes=max_bytes, backups=backups, sinks=sinks
        )
        self._pipeline = Pipeline({**own, **sinks}, registry, record_text)
        weakref.finalize(self, self._pipeline.stop).atexit = False

    def record(self, reply: FinishedReply) -> None:
        """Take note of a reply. Never waits or raises, and is safe in any thread and in a finaliser."""
        self._pipeline.offer(reply)

    def expect(self, model: str, basins: Iterable[str]) -> None:
        """Publish a model's series at zero before its first reply, so that alerts see that reply too."""
        self._pipeline.metrics.declare(model, basins)

    def flush(self, timeout: float = WAIT_SECONDS) -> bool:
        """Wait until every sink has had the replies recorded so far. False if the seconds ran out first."""
        return self._pipeline.drain(timeout)

    def close(self, timeout: float = WAIT_SECONDS) -> bool:
        """Flush, and end the threads. Later replies are dropped. A process flushes by itself as it exits."""
        self._pipeline.stop()
        return self.flush(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of a guard reports to the same monitor."""
        return self

    def __reduce__(self) -> tuple[Callable[[], Monitor], tuple[()]]:
        """In another process it has the same settings, and that process's default registry."""
        return self._again, ()
