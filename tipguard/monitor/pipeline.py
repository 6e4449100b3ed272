"""The threads that take a recorded reply to the metrics and to each sink, and count what is lost."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tipguard.monitor.queue_thread import QueueThread
from tipguard.monitor.reply import Entry, FinishedReply, basins_with
from tipguard.monitor.report import ACTION_WORDS

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

type Sink = Callable[[Entry], object]

BACKLOG = 2048  # replies that may wait for one sink before further ones are dropped

logger = logging.getLogger("tipguard")


def tell_logger(entry: Entry) -> None:
    """One record a reply: WARNING if it tipped, INFO if it was at risk or acted on, and otherwise DEBUG."""
    found = {"tipped": basins_with(entry, "tip", taken_back=False), "at risk": basins_with(entry, "warning")}
    first = {(action["kind"], action["basin"]): action["position"] for action in reversed(entry["actions"])}
    news = [f"{ACTION_WORDS[kind]} ({basin}) at token {at}" for (kind, basin), at in reversed(first.items())]
    news += [f"{what} ({', '.join(basins)})" for what, basins in found.items() if basins]
    bad = entry["stopped_by"] or found["tipped"]
    level = logging.WARNING if bad else logging.INFO if news else logging.DEBUG
    logger.log(level, "Reply %s: %s", entry["id"], "; ".join(news) or "no events", extra={"tipguard": entry})


class _Delivery:
    """Feeds one sink, and counts what it loses."""

    def __init__(self, name: str, sink: Sink, count_drop: Callable[[], None]) -> None:
        self._sink, self._count_drop, self._failing = sink, count_drop, False
        self.thread = QueueThread(name, self._deliver, BACKLOG)

    def offer(self, entry: Entry) -> None:
        if not self.thread.offer(entry):
            self._count_drop()

    def _deliver(self, entry: Entry) -> None:
        try:
            self._sink(entry)
            self._failing = False
        except Exception as error:
            self._count_drop()
            if not self._failing and self._sink is not tell_logger:
                logger.error("The sink %r is dropping events until it recovers: %s", self.thread.name, error)
            self._failing = True


class Pipeline:
    """One thread counts each reply and hands it on. Each sink has its own, so a slow one delays no other."""

    def __init__(self, sinks: Mapping[str, Sink], registry: CollectorRegistry | None, text: bool) -> None:
        from tipguard.monitor.metrics import metrics_in

        self.metrics, self._text = metrics_in(registry), text
        self._count_drops = self.metrics.dropped.labels("monitor").inc
        self._refused, self._lock = 0, threading.RLock()
        self._intake: QueueThread[FinishedReply] = QueueThread(
            "monitor", self._take, BACKLOG, at_end=self._stop_sinks
        )
        self._deliveries = [
            _Delivery(name, sink, self.metrics.dropped.labels(name).inc) for name, sink in sinks.items()
        ]

    def offer(self, reply: FinishedReply) -> None:
        if not self._intake.offer(reply):
            # A counter's own lock is not re-entrant, so a finaliser must not touch it.
            with self._lock:
                self._refused += 1

    def _count_refused(self) -> None:
        with self._lock:
            refused, self._refused = self._refused, 0
        self._count_drops(refused)

    def _take(self, reply: FinishedReply) -> None:
        self._count_refused()
        try:
            entry = reply.entry(self._text)
            self.metrics.observe(entry)
        except Exception:
            self._count_drops()
            logger.exception("A reply could not be recorded.")
        else:
            for delivery in self._deliveries:
                delivery.offer(entry)

    def drain(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        threads: list[QueueThread[Any]] = [self._intake, *(delivery.thread for delivery in self._deliveries)]
        drained = [thread.drain(deadline) for thread in threads]
        self._count_refused()
        return all(drained)

    def stop(self) -> None:
        self._intake.stop()

    def _stop_sinks(self) -> None:
        for delivery in self._deliveries:
            delivery.thread.stop()
