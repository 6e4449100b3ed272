"""What the routes share, and how a request becomes a job."""

import asyncio
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from starlette.requests import ClientDisconnect, Request

from tipguard_server.conversations import Conversations
from tipguard_server.errors import ApiError
from tipguard_server.generation.jobs import Job, JobQueue
from tipguard_server.monitoring.telemetry import ServerMonitor
from tipguard_server.schema import ChatAsk, TextAsk
from tipguard_server.settings import BODY_SECONDS, Settings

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
        self.jobs, self.conversations = JobQueue(), Conversations()
        self._encoding = ThreadPoolExecutor(1, "tipguard-encoder")
        self._admitting = 0  # requests that hold a place in the queue while they are encoded
        self.monitor = ServerMonitor(settings)
        self.monitor.gauge("ready", "1 once the guard is calibrated.", lambda: self.engine is not None)
        self.monitor.gauge("requests", "Requests that are running or queued.", lambda: len(self.jobs))

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.settings.name):
            message = f"This server has one model, {self.settings.name!r}. Ask for it by that name."
            raise ApiError(404, "model_not_found", message, "model")

    async def admit(self, request: Request, kind: type[ChatAsk | TextAsk]) -> Job:
        """Queue the request, or refuse it. The cheap checks come first."""
        ask = kind.parse(await _read_body(request, self.settings.max_body_bytes))
        self.check_model(ask.model)
        if self.engine is None:
            raise ApiError(503, "not_ready", NOT_READY, headers={"Retry-After": "5"})
        if len(self.jobs) + self._admitting > self.settings.max_queue:
            message = f"The server's queue of {self.settings.max_queue} requests is full. Try again soon."
            raise ApiError(429, "queue_full", message, headers={"Retry-After": "1"})
        self._admitting += 1
        try:
            prompts = await asyncio.wrap_future(self._encoding.submit(self.engine.encode, ask))
        finally:
            self._admitting -= 1
        prefix = "chatcmpl" if isinstance(ask, ChatAsk) else "cmpl"
        job = Job(f"{prefix}-{secrets.token_hex(12)}", ask, prompts, self.conversations.name(ask))
        self.jobs.add(job)
        return job

    def close(self) -> None:
        self._encoding.shutdown(cancel_futures=True)
        self.monitor.close()
