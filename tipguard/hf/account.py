"""Telling a monitor of the replies of a `generate` call, when that call ends."""

import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from tipguard.hf.call import Call
from tipguard.hf.caller import Caller
from tipguard.hf.loading import Tokenizer
from tipguard.hf.pieces import Pieces
from tipguard.monitor.monitor import Monitor
from tipguard.monitor.reply import Reply
from tipguard.monitor.report import token_count

logger = logging.getLogger("tipguard")


def _token_texts(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[str]:
    pieces = Pieces(tokenizer, continues=not tokenizer.chat_template, stops=())
    for token in tokens:
        pieces.add(token)
    pieces.finish()
    return pieces.texts


class Account:
    """One call's account.

    transformers announces no end, so the account is closed when an object dies that the call alone holds.

    Args:
        prompt: `(rows, length)` token ids, with -1 for padding.
    """

    def __init__(
        self, monitor: Monitor, call: Call, model: str, tokenizer: Tokenizer, prompt: Tensor
    ) -> None:
        self.seconds = 0.0  # the guard's own, over all rows
        self._monitor, self._call, self._model, self._tokenizer = monitor, call, model, tokenizer
        self._prompt = prompt.clone()
        self._output: Callable[[], Tensor | None] = lambda: None

    def follow(self, caller: Caller, session: object) -> None:
        """Close with `caller`'s call. A hand-written loop has no end to see, and closes with `session`."""
        if identity := caller.identity():
            self._output = caller.follow_output()
        weakref.finalize(identity() if identity else session, self._close)

    def _close(self) -> None:
        try:
            for reply in self._replies():
                self._monitor.record(reply)
        except Exception:
            logger.exception("The replies of a call could not be recorded.")

    def _replies(self) -> Iterator[Reply]:
        sequences, reports = self._call.outcome(self._output())
        for row, report in enumerate(reports):
            reply = Reply(report, self.seconds / len(reports), self._model, self._call.stopped_by.get(row))
            if self._monitor.wants_text:
                # Beams and several replies to one prompt each have a copy of it.
                prompt = self._prompt[row * (len(self._prompt) // len(reports))]
                reply = self._with_text(reply, prompt, sequences[row, len(prompt) :])
            yield reply

    def _with_text(self, reply: Reply, prompt: Tensor, tokens: Tensor) -> Reply:
        length = token_count(reply.report)
        texts = _token_texts(self._tokenizer, tokens[:length].tolist())
        return replace(
            reply,
            prompt=str(self._tokenizer.decode(prompt[prompt >= 0].tolist())),
            text="".join(texts),
            tokens=texts + [""] * (length - len(texts)),
        )
