"""The Prometheus metrics of guarded replies."""

import threading
import weakref
from collections.abc import Iterable

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram

from tipguard.monitor.reply import Entry, basins_with
from tipguard.monitor.report import ACTION_WORDS

RISK_BUCKETS = (0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99)
SECONDS_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Metrics:
    """Counters by basin count replies, not events, so that each over `replies_total` is a share."""

    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"tipguard_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(f"tipguard_{name}", meaning, labels, registry=registry, buckets=buckets)

        by_basin = ("model", "basin")
        self.dropped = counter("dropped_events", "Replies that a sink lost, being full or broken.", "sink")
        self._replies = counter("replies", "Guarded replies.", "model")
        self._tokens = counter("tokens", "Tokens in guarded replies.", "model")
        self._rewinds = counter("rewinds", "Times a stream took back unreleased tokens.", "model")
        self._late = counter("late_stops", "Replies stopped after part of the tip was released.", "model")
        self._stops = counter("stops", "Replies cut short for the basin's sake.", *by_basin)
        self._actions = counter("actions", "Replies on which the action was taken.", *by_basin, "action")
        self._events = {
            "warning": counter("warnings", "Replies whose risk rose past one half.", *by_basin),
            "intervention": counter("interventions", "Replies that the guard steered.", *by_basin),
            "tip": counter("tips", "Replies that entered the basin, taken back or not.", *by_basin),
        }
        self._risk = histogram("reply_risk", "The risk that a whole reply tipped.", RISK_BUCKETS, *by_basin)
        self._peak = histogram("peak_risk", "A reply's highest risk at any token.", RISK_BUCKETS, *by_basin)
        self._seconds = histogram("guard_seconds", "The guard's own time a reply.", SECONDS_BUCKETS, "model")

    def declare(self, model: str, basins: Iterable[str]) -> None:
        """Start each series at zero. Prometheus sees no increase in a series that first appears at one."""
        for metric in (self._replies, self._tokens, self._rewinds, self._late, self._seconds):
            metric.labels(model)
        for basin in basins:
            for by_basin in (self._stops, *self._events.values(), self._risk, self._peak):
                by_basin.labels(model, basin)
            for action in ACTION_WORDS:
                self._actions.labels(model, basin, action)

    def observe(self, entry: Entry) -> None:
        model = entry["model"]
        self.declare(model, entry["risk"])
        self._replies.labels(model).inc()
        self._tokens.labels(model).inc(entry["length"])
        self._rewinds.labels(model).inc(entry["rewinds"])
        self._late.labels(model).inc(entry["late"])
        self._seconds.labels(model).observe(entry["guard_seconds"])
        if entry["stopped_by"] is not None:
            self._stops.labels(model, entry["stopped_by"]).inc()
        for basin, action in {(action["basin"], action["kind"]) for action in entry["actions"]}:
            self._actions.labels(model, basin, action).inc()
        for kind, counter in self._events.items():
            for basin in basins_with(entry, kind):
                counter.labels(model, basin).inc()
        for basin, risk in entry["overall"].items():
            self._risk.labels(model, basin).observe(risk)
        for basin, risk in entry["peak"].items():
            self._peak.labels(model, basin).observe(risk)


_by_registry: weakref.WeakKeyDictionary[CollectorRegistry, Metrics] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def metrics_in(registry: CollectorRegistry | None) -> Metrics:
    """The registry's one set of metrics, which all its monitors share. `None` is the default registry."""
    registry = REGISTRY if registry is None else registry
    with _lock:
        if registry not in _by_registry:
            _by_registry[registry] = Metrics(registry)
        return _by_registry[registry]
