"""Sending a job's news to its client, and cancelling the job when the client leaves."""

import asyncio
import json
from collections.abc import AsyncIterator

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from tipguard_server.errors import ApiError
from tipguard_server.generation.jobs import FinishedChoice, Job, Piece
from tipguard_server.protocol.completions import ChatAsk
from tipguard_server.protocol.fields import Json
from tipguard_server.protocol.responses import ResponseShapes
from tipguard_server.protocol.shapes import Shapes
from tipguard_server.service import Service

STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"x-accel-buffering", b"no")]


def _as_event(data: Json) -> str:
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data, separators=(',', ':'))}\n\n"


class Answer(Response):
    """Starlette's own responses notice no departure until they start to send, which may be minutes."""

    def __init__(self, service: Service, job: Job, shapes: type[Shapes | ResponseShapes] = Shapes) -> None:
        super().__init__()
        self._service, self._job = service, job
        self._shapes = shapes(job, service.settings.name)
        self._finished: list[FinishedChoice] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            if self._job.ask.stream:
                await self._stream(send)
            else:
                async for _ in self._news():
                    pass
                if not self._job.cancelled:
                    await JSONResponse(self._shapes.whole(self._finished))(scope, receive, send)
        finally:
            watcher.cancel()
            self._job.cancelled = True

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._job.cancelled = True
        self._job.post(None)

    async def _news(self) -> AsyncIterator[Piece | FinishedChoice]:
        job = self._job
        while (news := await job.news.get()) is not None:
            if isinstance(news, ApiError):
                raise news
            if isinstance(news, FinishedChoice):
                self._finished.append(news)
                if isinstance(job.ask, ChatAsk) and job.conversation is not None:
                    self._service.conversations.remember(job.ask, news.text, job.conversation)
            yield news

    async def _stream(self, send: Send) -> None:
        async def emit(*events: Json) -> None:
            body = "".join(map(_as_event, events))
            await send({"type": "http.response.body", "body": body.encode(), "more_body": True})

        await send({"type": "http.response.start", "status": 200, "headers": list(STREAM_HEADERS)})
        await emit(*self._shapes.opening())
        try:
            async for news in self._news():
                await emit(*self._shapes.chunks(news))
            await emit(*self._shapes.closing(self._finished))
        except ApiError as error:
            await emit(error.body())
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
