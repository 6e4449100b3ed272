"""The server's monitor, and its metrics beside the guard's."""

from collections.abc import Callable
from dataclasses import replace

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tipguard.monitor.monitor import Monitor
from tipguard.monitor.reply import FinishedReply
from tipguard_server.monitoring.history import History
from tipguard_server.settings import Settings

USUAL_STATUSES = (200, 400, 429, 500, 503)  # published at zero, so that alerts see the first of each


class ServerMonitor(Monitor):
    """Files each reply under the name by which clients know the model."""

    def __init__(self, settings: Settings) -> None:
        self.registry, self.history = CollectorRegistry(), History()
        self._model = settings.name
        super().__init__(
            settings.log,
            record_text=settings.record_text,
            registry=self.registry,
            sinks={"dashboard": self.history},
        )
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
