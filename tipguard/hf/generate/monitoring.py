"""Telling a monitor of the replies of a `generate` call, when that call ends."""

import logging
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from tipguard.control.replies import Replies
from tipguard.control.reply import Reply
from tipguard.control.requests import finish, with_text
from tipguard.hf.generate.call import Call
from tipguard.hf.generate.caller import Caller
from tipguard.hf.generate.outputs import replies_in
from tipguard.hf.scoring.forecasting import in_row
from tipguard.model.pieces import Pieces
from tipguard.monitor.monitor import Monitor

logger = logging.getLogger("tipguard")


def record(monitor: Monitor, replies: Replies, ended: Sequence[Reply], model: str) -> None:
    """Tell the monitor of a call's replies, which are in the order of its output."""
    vocabulary, finished = replies.vocabulary, finish(replies, ended, [one.steps for one in ended], model)
    for row, (reply, entry) in enumerate(zip(ended, finished, strict=True)):
        entry = replace(entry, report=in_row(entry.report, row))
        if monitor.wants_text:
            pieces = Pieces(vocabulary, continues=vocabulary.template is None)
            for token in reply.tokens:
                pieces.add(token)
            pieces.finish()
            entry = with_text(entry, replies, reply, pieces.texts + [""] * (reply.steps - len(pieces)))
        monitor.record(entry)


def _record(monitor: Monitor, call: Call, model: str, output: Callable[[], Tensor | None]) -> None:
    """Record the replies in the call's output, or else each row's as far as it got."""
    try:
        with call.lock:
            found = None if (sequences := output()) is None else replies_in(call, sequences.cpu())
            ended = [one for one in found or call.rows[:: call.layout.beams] if one.steps]
            record(monitor, call.replies, ended, model)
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
