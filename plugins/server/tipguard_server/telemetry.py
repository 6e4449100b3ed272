"""The server's monitor, and its metrics beside the guard's."""

from collections.abc import Callable
from dataclasses import replace

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tipguard.monitor.eventlog import is_stream
from tipguard.monitor.monitor import Monitor
from tipguard.monitor.reply import FinishedReply
from tipguard_server.dashboard.index import Index
from tipguard_server.dashboard.routes import Dashboard
from tipguard_server.settings import Settings

USUAL_STATUSES = (200, 400, 429, 500, 503)  # published at zero, so that alerts see the first of each


class ServerMonitor(Monitor):
    """Files each reply under the name by which clients know the model."""

    def __init__(self, settings: Settings) -> None:
        self.registry, log = CollectorRegistry(), settings.log
        self._model = settings.name
        on_disk = log is not None and not is_stream(log)
        own = None if on_disk else Index([])
        super().__init__(
            settings.log,
            record_text=settings.record_text,
            registry=self.registry,
            sinks={"dashboard": own} if own else {},
        )
        self.dashboard = Dashboard(own or Index([log] if log else []))
        self.failures = Counter(
            "tipguard_server_failures", "Requests on which the model failed.", registry=self.registry
        )
        ProcessCollector(registry=self.registry)

    def record(self, reply: FinishedReply) -> None:
        super().record(replace(reply, model=self._model))

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(f"tipguard_server_{name}", meaning, registry=self.registry).set_function(read)


class CountResponses:
    """Counts the responses of /v1 by status."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._counter = Counter(
            "tipguard_server_responses", "Responses of /v1.", ["status"], registry=registry
        )
        for status in USUAL_STATUSES:
            self._counter.labels(status)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def count(message: Message) -> None:
            if message["type"] == "http.response.start" and scope["path"].startswith("/v1/"):
                self._counter.labels(message["status"]).inc()
            await send(message)

        await self._app(scope, receive, count)
