"""The queue between the web server and the model, which writes one reply at a time."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tipguard_server.errors import ApiError
from tipguard_server.schema import ChatAsk, TextAsk


class Encoded(NamedTuple):
    """One prompt, ready for the model."""

    prompt: list[int] | list[dict[str, str]]  # token ids, or messages that are safe to encode as they are
    length: int  # in tokens
    max_new_tokens: int


class Piece(NamedTuple):
    """Text that the guard has released, and its tokens."""

    choice: int
    text: str
    tokens: list[dict[str, Any]]


class FinishedChoice(NamedTuple):
    """A finished reply."""

    choice: int
    text: str
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int
    verdict: dict[str, Any]  # the response's `tipguard` field


type News = Piece | FinishedChoice | ApiError | None  # None: nothing more will come


@dataclass(eq=False)
class Job:
    """One request. It is made on the event loop, and the model's thread posts its news."""

    id: str
    ask: ChatAsk | TextAsk
    prompts: Sequence[Encoded]
    conversation: str | None
    cancelled: bool = False
    interrupt: Callable[[], None] | None = None  # closes the stream that is being written
    news: asyncio.Queue[News] = field(default_factory=asyncio.Queue)
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)

    def post(self, news: News) -> None:
        """Never waits, so that a client who reads slowly does not hold the model up."""
        with suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(self.news.put_nowait, news)


class JobQueue:
    """First come, first served."""

    def __init__(self) -> None:
        self._closed = False
        self._waiting: deque[Job] = deque()
        self._running: Job | None = None
        self._changed = threading.Condition()

    def __len__(self) -> int:
        """The jobs that are waiting or running."""
        with self._changed:
            return len(self._waiting) + (self._running is not None)

    def add(self, job: Job) -> None:
        with self._changed:
            self._waiting.append(job)
            self._changed.notify()

    def cancel(self, job: Job) -> None:
        """Free the job's place, or stop it at its next token."""
        job.cancelled = True
        with self._changed:
            if job in self._waiting:
                self._waiting.remove(job)
        if (interrupt := job.interrupt) is not None:
            interrupt()

    def take(self) -> Job | None:
        """Wait for the next job. None once the queue is closed."""
        with self._changed:
            self._running = None
            while not (self._waiting or self._closed):
                self._changed.wait(1)  # Windows delivers no Ctrl+C to a wait without end
            self._running = None if self._closed else self._waiting.popleft()
            return self._running

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
