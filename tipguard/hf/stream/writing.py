"""One held reply, whatever engine chooses its tokens: what is kept, what is released, and how it ends."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tipguard.basins.phrases import redact
from tipguard.control.replies import Replies
from tipguard.control.reply import Held
from tipguard.control.requests import finish, with_text
from tipguard.control.step import force
from tipguard.hf.calibration.profile import Prepared
from tipguard.hf.forward.running import input_device
from tipguard.hf.stream.parts import Parts
from tipguard.hf.stream.request import Request
from tipguard.hf.templates import seams
from tipguard.model.pieces import Pieces
from tipguard.model.sampling import Sampling
from tipguard.monitor.reply import FinishedReply
from tipguard.monitor.report import Report

LONGEST_REWIND = 64  # tokens

type FinishReason = Literal["stop", "length", "tipped", "closed"]


class Token(NamedTuple):
    """One delivered token."""

    text: str  # of the answer; empty for a special token, and for the first bytes of a character
    risk: dict[str, float]  # by basin, from before it was chosen
    steered: bool
    reasoning: str = ""


class Writing:
    """An engine steps `reply`, lets this `look` at the scores, and has it `take` the token that is chosen.

    Once an attempt `is_over`, and its last token is not `unread`, the engine asks it to `conclude`.

    Args:
        send: takes released tokens, and may wait for the reader.
        closed: whether the reader has left.

    Attributes:
        logprobs: if the request wants them: for each token, its own and then the likeliest, after steering.
        rest: what the answer and the reasoning gain after the last token, such as the fallback.
    """

    def __init__(
        self,
        prepared: Prepared,
        request: Request,
        send: Callable[[list[Token]], None],
        closed: Callable[[], bool],
    ) -> None:
        self.prepared, self.request, self._send, self.closed = prepared, request, send, closed
        self.pieces = Pieces(prepared.vocabulary, request.continues, request.stops)
        self.held = Held(request.retries, request.fallback)
        self.logprobs: list[list[tuple[int, float]]] = []
        self.rest = "", ""
        self.lock = threading.RLock()  # around the reply, whose report a reader may ask for
        self.replies = prepared.replies(input_device(prepared.model))
        self.reply = self.replies.open(request.prompt, Sampling())  # until an engine opens it
        self._parts = Parts(request.form) if request.form else None
        self._ends: Sequence[int] = ()
        self._over: Literal["stop", "length", "dropped", "closed"] | None = None  # why this attempt is
        self._closing: dict[int, int] = {}  # by position, the tokens with which the guard closes a thought
        self._scores = torch.empty(0)
        self._apart = 0  # characters of the released tokens that are not the answer's

    def open(
        self, replies: Replies, sampling: Sampling, ends: Sequence[int], window: Tensor | None = None
    ) -> None:
        own: dict[str, Any] = {"held": self.held, "system": self.request.system, "window": window}
        self.replies, self._ends = replies, ends
        self.reply = replies.open(self.request.prompt, sampling, reach=LONGEST_REWIND + 1, **own)

    @property
    def is_over(self) -> bool:
        return self._over is not None

    @property
    def unread(self) -> bool:
        """Whether the model must still read the reply's last token, which no choice follows."""
        return self._over in (None, "stop", "length") and self.reply.taken not in (None, *self._ends)

    @property
    def calls(self) -> list[dict[str, Any]]:
        """The tool calls, each a `name` and `arguments`. Hand them on only if the reply `is_whole`."""
        return self._parts.calls if self._parts else []

    @property
    def is_whole(self) -> bool:
        """Whether nothing of it was withheld."""
        return not any(one.kind in ("block", "mask") for one in self.report(self.held.sent).actions)

    def look(self, scores: Tensor) -> None:
        """See the guarded scores, `(1, vocabulary)`, and change them in place to close a thought."""
        if (token := self._closing.get(len(self.pieces))) is not None:
            force(scores, *torch.tensor([[0], [token]], device=scores.device))
        if self.request.logprobs is not None:
            self._scores = scores[0].log_softmax(0)

    def take(self, token: int) -> None:
        pieces = self.pieces
        if self.request.logprobs is not None:
            tokens = [token, *self._scores.topk(self.request.logprobs).indices.tolist()]
            self.logprobs[len(pieces) :] = [list(zip(tokens, self._scores[tokens].tolist(), strict=True))]
        with self.lock:
            self.reply.taken = token
            pieces.add(token)
            if pieces.cut_at_stop() or token in self._ends:
                self._over = "stop"
                self.replies.cut(self.reply, len(pieces))
            self._settle()
        if not self._over and self.request.hold_back is not None:
            self._release(min(self.replies.judge.sound(self.reply, self.request.hold_back), pieces.settled()))
        if self.closed():
            self._over = "closed"
        elif not self._over and len(pieces) >= self.request.most_tokens:
            self._over = "length"

    def _settle(self, ended: bool = False) -> None:
        with self.lock:
            begun = self.reply.steps > 1 and not ended
            if (position := self.replies.settle(self.reply, ended)) is not None:
                if self.reply.ending and begun and not self._closing:
                    self._close_thought(position)
                self.pieces.cut(position)
                self._over = "dropped"

    def _close_thought(self, position: int) -> None:
        """A thought that tips is closed, once, so that the answer still comes."""
        form, tokenizer, tokens = self.request.form, self.prepared.tokenizer, self.pieces.tokens
        if form is None or not form.is_thinking(self.prepared.vocabulary.decode(tokens, True)):
            return
        marks = seams(tokenizer)
        if form.is_thinking(self.prepared.vocabulary.decode(tokens[:position], True)):
            closing = tokenizer.encode(marks.after_thought or form.closing(), add_special_tokens=False)
        else:
            closing = [] if position or marks.prompted else marks.answering
        if closing and position + len(closing) < self.request.most_tokens:
            self._closing = dict(enumerate(closing, position))
            self.replies.restart(self.reply, position)

    def _parted(self, token: int, text: str) -> tuple[str, str]:
        if self._parts is None:
            return text, ""
        vocabulary = self.prepared.vocabulary
        special = not vocabulary.piece(token) and token not in self._ends
        answer, reasoning = self._parts.feed(vocabulary.decode([token], True) if special else text, special)
        self._apart += len(text) - len(answer)
        return answer, reasoning

    def _release(self, end: int) -> None:
        if end > (start := self.held.sent):
            figures, self.held.sent = self.replies.reporter.figures(self.reply, start, end), end
            parts = map(
                self._parted, self.pieces.tokens[start:end], self.pieces.texts[start:end], strict=True
            )
            self._send([Token(text, *own, rest) for (text, rest), own in zip(parts, figures, strict=True)])

    def conclude(self) -> FinishReason | None:
        """Judge the end of an attempt. With `None`, the reply is to go on from its kept tokens."""
        if self._over == "closed" or not self.reply.held:
            return "closed"
        if self._over != "dropped" and self.reply.steps:
            self._settle(ended=True)
        if self._over == "dropped" and not self.reply.ending:
            self._over = None
            return None
        if not (ending := self.reply.ending):
            self.pieces.finish()
        self._release(len(self.pieces))
        if ending:
            answered = self._apart < sum(map(len, self.pieces.texts)) or not self._parts
            self.rest = ending.fallback if answered else ending.fallback.lstrip(), ""
            return "tipped"
        if self._parts:
            self.rest = self._parts.feed(None)
            self._apart -= len(self.rest[0])
        return "length" if self._over == "length" else "stop"

    def report(self, length: int) -> Report:
        """The report of the first `length` tokens, with its spans counted in the answer."""
        with self.lock:
            report, apart = self.replies.reports([self.reply], [length])[0], self._apart
        spans = [replace(one, start=one.start - apart, end=one.end - apart) for one in report.spans]
        return replace(report, spans=[one for one in spans if one.start >= 0]) if apart else report

    def finished(self, wants_text: bool) -> FinishedReply | None:
        """The reply as a monitor takes it, if one was begun."""
        if not self.reply.steps and not self.reply.ending:
            return None
        with self.lock:
            (entry,) = finish(self.replies, [self.reply], [self.held.sent], self.prepared.model.name_or_path)
        if conversation := self.request.conversation:
            entry = replace(entry, conversation=redact(self.prepared.basins, [conversation])[0])
        if wants_text:
            texts, ending = self.pieces.texts[: self.held.sent], self.reply.ending
            entry = with_text(entry, self.replies, self.reply, texts, ending.fallback if ending else "")
        return entry
