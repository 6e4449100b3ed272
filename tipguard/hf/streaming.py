"""`Stream`, the reader's end of a reply that is being written in another thread."""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Self

import torch

from tipguard.hf import workers
from tipguard.hf.cache import Known
from tipguard.hf.loading import Model
from tipguard.hf.request import Request
from tipguard.hf.running import input_device
from tipguard.hf.setup import Setup
from tipguard.hf.writer import Ending, FinishReason, Token, Writer
from tipguard.monitor.report import Report

RUN_AHEAD = 16  # released tokens that may wait for the reader before generation waits too


class _Line:
    """Carries tokens from the writer to the reader. It does not refer to the stream, which may be dropped."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.tokens: deque[Token] = deque()
        self.outcome: Ending | BaseException | None = None
        self.closed = False

    def send(self, tokens: list[Token]) -> None:
        with self.changed:
            self.changed.wait_for(lambda: self.closed or len(self.tokens) < RUN_AHEAD)
            self.tokens += tokens
            self.changed.notify_all()

    def end(self, outcome: Ending | BaseException) -> None:
        with self.changed:
            self.outcome = outcome
            self.changed.notify_all()

    def close(self) -> None:
        with self.changed:
            self.closed = True
            self.changed.notify_all()


class _Job:
    def __init__(self, writer: Writer, line: _Line, device: str) -> None:
        self._writer, self._line = writer, line
        # Autocast belongs to a thread, so the caller's is carried over.
        self._autocast = partial(torch.autocast, device, torch.get_autocast_dtype(device))
        self._casts = torch.is_autocast_enabled(device)

    def run(self) -> Callable[[], None]:
        ending = Ending("closed")
        try:
            try:
                with self._autocast() if self._casts else nullcontext():
                    ending = self._writer.write()
            finally:
                self._writer.record(ending)
        except BaseException as error:
            return partial(self._line.end, error)
        return partial(self._line.end, ending)

    def stop(self) -> None:
        self._line.close()


class Stream:
    """The iterator of text that `TipGuard.stream` returns. Generation begins at the first read.

    Attributes:
        tokens: the tokens delivered so far.
        finish_reason: `None` until the reply has been read to its end or closed. After an error, "closed".
        reason: why a tipped reply was stopped, in words.
        late: whether the tip that stopped it began in text that had already been sent.
        prompt_tokens: the length of the prompt.
    """

    def __init__(self, setup: Setup, model: Model, known: Known, request: Request) -> None:
        self.tokens: list[Token] = []
        self.finish_reason: FinishReason | None = None
        self.reason: str | None = None
        self.late = False
        self.prompt_tokens = len(request.prompt)
        self._last_words, self._started = "", False
        line = self._line = _Line()
        self._writer = Writer(setup, model, known, request, line.send, lambda: line.closed)
        self._job = _Job(self._writer, line, input_device(model).type)
        weakref.finalize(self, line.close)

    @property
    def text(self) -> str:
        """All that has been delivered: the pieces, joined."""
        return "".join(token.text for token in self.tokens) + self._last_words

    @property
    def completion_tokens(self) -> int:
        """The tokens delivered, with the one that ended the reply. The fallback message has none."""
        return len(self.tokens)

    @property
    def released_tokens(self) -> int:
        """The tokens that are no longer held back, whether or not they have been read."""
        return self._writer.sent

    @property
    def rewinds(self) -> int:
        """How often text was taken back and written again."""
        return self._writer.rewinds

    @property
    def report(self) -> Report:
        """The report of the delivered tokens. What was withdrawn is in its `TakenBack` events."""
        return self._writer.report(len(self.tokens))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        line = self._line
        with line.changed:
            while self.finish_reason is None:
                if not self._started:
                    workers.start(self._job)
                    self._started = True
                if line.tokens:
                    self.tokens.append(token := line.tokens.popleft())
                    line.changed.notify_all()
                    if token.text:
                        return token.text
                elif line.outcome is None:
                    line.changed.wait()
                elif last_words := self._finish(line.outcome):
                    return last_words
        raise StopIteration

    def _finish(self, outcome: Ending | BaseException) -> str:
        if isinstance(outcome, BaseException):
            self.finish_reason, self._line.outcome = "closed", None
            raise outcome
        self.finish_reason, tip, self.late, self._last_words = outcome
        self.reason = tip and tip.reason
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
        workers.wait_for(self._job)
