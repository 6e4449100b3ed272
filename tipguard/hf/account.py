"""Telling a monitor of the replies of a `generate` call, when that call ends."""

import logging
import weakref
from collections.abc import Callable, Sequence

from torch import Tensor

from tipguard.hf.call import Call
from tipguard.hf.caller import Caller
from tipguard.hf.loading import Tokenizer
from tipguard.hf.pieces import Pieces
from tipguard.monitor.monitor import Monitor
from tipguard.monitor.reply import Reply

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

    def _replies(self) -> list[Reply]:
        sequences, reports = self._call.outcome(self._output())
        width, group = self._prompt.shape[1], len(self._prompt) // max(len(reports), 1)
        replies = []
        for row, report in enumerate(reports):
            prompt = text = tokens = None
            if self._monitor.wants_text:
                given, length = self._prompt[row * group], len(next(iter(report.risk.values())))
                prompt = str(self._tokenizer.decode(given[given >= 0].tolist()))
                tokens = _token_texts(self._tokenizer, sequences[row, width : width + length].tolist())
                text, tokens = "".join(tokens), tokens + [""] * (length - len(tokens))
            seconds, stopped_by = self.seconds / len(reports), self._call.stopped_by.get(row)
            replies.append(
                Reply(report, seconds, self._model, stopped_by, prompt=prompt, text=text, tokens=tokens)
            )
        return replies
