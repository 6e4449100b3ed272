"""Telling a monitor of the replies of a `generate` call, when that call ends."""

import logging
import weakref
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from tipguard.control.requests import finish, with_text
from tipguard.hf.generate.call import Call
from tipguard.hf.generate.caller import Caller
from tipguard.hf.generate.outputs import replies_in
from tipguard.hf.scoring.forecasting import in_row
from tipguard.model.pieces import Pieces
from tipguard.monitor.monitor import Monitor

logger = logging.getLogger("tipguard")


def _record(monitor: Monitor, call: Call, model: str, output: Callable[[], Tensor | None]) -> None:
    """Record the replies in the call's output, or else each row's as far as it got."""
    try:
        with call.lock:
            sequences, vocabulary = output(), call.vocabulary
            found = None if sequences is None else replies_in(call, sequences.cpu())
            replies = [one for one in found or call.rows[:: call.layout.beams] if one.steps]
            finished = finish(call.replies, replies, [one.steps for one in replies], model)
        for row, (reply, entry) in enumerate(zip(replies, finished, strict=True)):
            entry = replace(entry, report=in_row(entry.report, row))
            if monitor.wants_text:
                pieces = Pieces(vocabulary, continues=vocabulary.template is None)
                for token in reply.tokens:
                    pieces.add(token)
                pieces.finish()
                texts = pieces.texts + [""] * (reply.steps - len(pieces))
                entry = with_text(entry, call.replies, reply, texts)
            monitor.record(entry)
    except Exception:
        logger.exception("The replies of a call could not be recorded.")


class _Token:
    """Something to hold, whose end can be seen."""


def record_at_end(monitor: Monitor, call: Call, caller: Caller, model: str) -> object:
    """transformers announces no end, so replies are recorded when an object dies that the call alone holds.

    A loop of the user's own has none. It ends with the object that is returned.
    """
    token, identity = _Token(), caller.identity()
    output = caller.follow_output() if identity else lambda: None
    weakref.finalize(identity() if identity else token, _record, monitor, call, model, output)
    return token
