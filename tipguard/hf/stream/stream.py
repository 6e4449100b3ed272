"""`Stream`, the reader's end of a reply that is being written in another thread."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, Self

import torch

from tipguard.hf.calibration.profile import Prepared
from tipguard.hf.forward.running import input_device
from tipguard.hf.stream.request import Request
from tipguard.hf.stream.writer import Writer
from tipguard.hf.stream.writing import FinishReason, Token, Writing
from tipguard.monitor.monitor import Monitor
from tipguard.monitor.report import Event, Report

RUN_AHEAD = 16  # released tokens that may wait for the reader before generation waits too
MOST_STREAMS = 4096  # that are open at once; a further one waits for one of them to end
THREAD_NAME = "tipguard-stream"


class _Line:
    """Carries tokens from the writer to the reader. It does not refer to the stream, which may be dropped."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.tokens: deque[Token] = deque()
        self.closed = False

    def send(self, tokens: list[Token]) -> None:
        with self.changed:
            self.changed.wait_for(lambda: self.closed or len(self.tokens) < RUN_AHEAD)
            self.tokens += tokens
            self.changed.notify_all()

    def wake(self, _: object) -> None:
        with self.changed:
            self.changed.notify_all()

    def close(self) -> None:
        with self.changed:
            self.closed = True
            self.changed.notify_all()


_lines: weakref.WeakSet[_Line] = weakref.WeakSet()


def _close_all() -> None:
    for line in list(_lines):
        line.close()


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Threads are kept, since torch gives each new one a pool of its own. A forked process gets new ones."""
    # Python joins the pool's threads before `atexit` runs, and an unread stream would hold it up for ever.
    threading._register_atexit(_close_all)  # type: ignore[attr-defined]
    return ThreadPoolExecutor(MOST_STREAMS, THREAD_NAME)


def _write(
    writing: Writing,
    on_event: Callable[[Event], object] | None,
    monitor: Monitor | None,
    device: str,
    autocast: torch.dtype | None,
) -> FinishReason:
    try:
        with nullcontext() if autocast is None else torch.autocast(device, autocast):
            return Writer(writing, on_event).write()
    finally:
        if monitor is not None and (entry := writing.finished(monitor.wants_text)):
            monitor.record(entry)


class Stream:
    """The iterator of text that `TipGuard.stream` returns. Generation begins at the first read.

    Attributes:
        tokens: the tokens delivered so far.
        finish_reason: `None` until the reply has been read to its end or closed. After an error, "closed".
        reason: why a tipped reply was stopped, in words.
        late: whether the tip that stopped it began in text that had already been sent.
        prompt_tokens: the length of the prompt.
    """

    def __init__(
        self,
        prepared: Prepared,
        request: Request,
        on_event: Callable[[Event], object] | None,
        monitor: Monitor | None,
    ) -> None:
        self.tokens: list[Token] = []
        self.finish_reason: FinishReason | None = None
        self.reason: str | None = None
        self.late = False
        self.prompt_tokens = len(request.prompt)
        self._last_words = self._last_thoughts = ""
        line = self._line = _Line()
        _lines.add(line)
        self._reply = Writing(prepared, request, line.send, lambda: line.closed)
        # Autocast belongs to a thread, so the caller's is carried over.
        device = input_device(prepared.model).type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        self._write = partial(_write, self._reply, on_event, monitor, device, autocast)
        self._writing: Future[FinishReason] | None = None
        weakref.finalize(self, line.close)

    @property
    def text(self) -> str:
        """All that has been delivered: the pieces, joined."""
        return "".join(token.text for token in self.tokens) + self._last_words

    @property
    def reasoning(self) -> str:
        """A thinking model's thoughts so far, which are no part of the pieces."""
        return "".join(token.reasoning for token in self.tokens) + self._last_thoughts

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """Each a `name` and its `arguments`, once the reply has ended with nothing withheld."""
        return self._reply.calls if self.finish_reason in ("stop", "length") and self._reply.is_whole else []

    @property
    def completion_tokens(self) -> int:
        """The tokens delivered, with the one that ended the reply. The fallback message has none."""
        return len(self.tokens)

    @property
    def released_tokens(self) -> int:
        """The tokens that are no longer held back, whether or not they have been read."""
        return self._reply.held.sent

    @property
    def rewinds(self) -> int:
        """How often text was taken back and written again."""
        return self._reply.reply.rewinds

    @property
    def report(self) -> Report:
        """The report of the delivered tokens. What was withdrawn is in its `TakenBack` events."""
        return self._reply.report(len(self.tokens))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        line = self._line
        with line.changed:
            while self.finish_reason is None:
                if self._writing is None:
                    self._writing = _pool(os.getpid()).submit(self._write)
                    self._writing.add_done_callback(line.wake)
                if line.tokens:
                    self.tokens.append(token := line.tokens.popleft())
                    line.changed.notify_all()
                    if token.text:
                        return token.text
                elif not self._writing.done():
                    line.changed.wait()
                elif last_words := self._finish(self._writing):
                    return last_words
        raise StopIteration

    def _finish(self, writing: Future[FinishReason]) -> str:
        self.finish_reason, self._writing = "closed", None  # as an error leaves it
        self.finish_reason = writing.result()
        if self.finish_reason == "tipped" and (ending := self._reply.reply.ending):
            self.reason, self.late = ending.reason, ending.late
        self._last_words, self._last_thoughts = self._reply.rest
        return self._last_words

    def close(self) -> None:
        """Stop generating after the current step, without waiting for it. Safe from any thread."""
        with self._line.changed:
            self.finish_reason = self.finish_reason or "closed"
            self._line.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Close, and wait until the model is free."""
        self.close()
        if self._writing is not None and not threading.current_thread().name.startswith(THREAD_NAME):
            wait([self._writing])
