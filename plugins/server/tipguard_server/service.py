"""What the routes share, and how a request becomes a job."""

import asyncio
import secrets
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING

from starlette.requests import ClientDisconnect, Request

from tipguard_server.conversations import Conversations
from tipguard_server.errors import ApiError
from tipguard_server.generation.jobs import Job
from tipguard_server.protocol.checks import CheckAsk, ModerationAsk
from tipguard_server.protocol.completions import ChatAsk, TextAsk
from tipguard_server.protocol.fields import Body, Json
from tipguard_server.settings import BODY_SECONDS, Settings
from tipguard_server.telemetry import ServerMonitor

if TYPE_CHECKING:
    from tipguard_server.generation.engine import Engine

NOT_READY = "The model is still loading or calibrating. Wait until /healthz answers 200."


async def _read_body(request: Request, limit: int) -> bytes:
    """Counts what arrives, since a chunked body declares no length."""
    too_large = f"The body is over this server's limit of {limit} bytes. Send less."
    if int(request.headers.get("content-length", 0)) > limit:
        raise ApiError(413, "body_too_large", too_large)
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise ApiError(413, "body_too_large", too_large)
    except (TimeoutError, ClientDisconnect) as error:
        message = f"The body did not arrive within {BODY_SECONDS:g} seconds. Send the request again."
        raise ApiError(408, "body_timeout", message, headers={"Connection": "close"}) from error
    return bytes(body)


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.started = settings, int(time.time())
        self.engine: Engine | None = None  # until the guard is calibrated
        self.conversations = Conversations()
        self._encoding = ThreadPoolExecutor(1, "tipguard-encoder")
        self._checking = ThreadPoolExecutor(1, "tipguard-checker")
        self._admitting = 0  # requests that hold a place in the queue while they are encoded or checked
        self.monitor = ServerMonitor(settings)
        self.monitor.gauge("ready", "1 once the guard is calibrated.", lambda: self.engine is not None)
        self.monitor.gauge("requests", "Requests that are running or queued.", lambda: len(self.jobs))

    @property
    def jobs(self) -> list[Job]:
        """Those that are running or waiting."""
        return list(self.engine.jobs.copy()) if self.engine else []

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.settings.name):
            message = f"This server has one model, {self.settings.name!r}. Ask for it by that name."
            raise ApiError(404, "model_not_found", message, "model")

    async def read[Kind: Body](self, request: Request, kind: type[Kind]) -> Kind:
        return kind.parse(await _read_body(request, self.settings.max_body_bytes))

    @contextmanager
    def _place(self) -> Iterator[Engine]:
        """Hold a place in the queue, or refuse."""
        if (engine := self.engine) is None:
            raise ApiError(503, "not_ready", NOT_READY, headers={"Retry-After": "5"})
        taken = self._admitting + sum(len(job.choices) - job.ended for job in self.jobs)
        if taken >= engine.at_once + self.settings.max_queue:
            message = f"The server's queue of {self.settings.max_queue} requests is full. Try again soon."
            raise ApiError(429, "queue_full", message, headers={"Retry-After": "1"})
        self._admitting += 1
        try:
            yield engine
        finally:
            self._admitting -= 1

    async def admit(self, ask: ChatAsk | TextAsk, prefix: str) -> Job:
        self.check_model(ask.model)
        with self._place() as engine:
            choices = await asyncio.wrap_future(self._encoding.submit(engine.encode, ask))
            job = Job(f"{prefix}-{secrets.token_hex(12)}", ask, choices, self.conversations.name(ask))
            engine.jobs.add(job)  # which takes over its place
        await asyncio.wrap_future(self._encoding.submit(engine.start, job))
        return job

    async def check(self, ask: CheckAsk | ModerationAsk) -> Json:
        """Any model may be named, since that is not the one that judges."""
        with self._place() as engine:
            return await asyncio.wrap_future(self._checking.submit(engine.check, ask))

    def close(self) -> None:
        for thread in (self._encoding, self._checking):
            thread.shutdown(cancel_futures=True)
        self.monitor.close()
        self.monitor.dashboard.close()
