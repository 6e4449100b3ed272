"""The stopping criterion that ends the rows of a plain `generate` call that have tipped."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteria

from tipguard.errors import TipGuardError
from tipguard.hf.generate.call import Call
from tipguard.hf.generate.caller import Method, find_caller


class StopOnTip(StoppingCriteria):
    """Made by `TipGuard.stopping_criterion`. One can serve many calls and many threads.

    Args:
        call: gives the guard's call in the current thread.
    """

    def __init__(self, call: Callable[[], Call | None]) -> None:
        self._call = call

    @property
    def stopped(self) -> dict[int, str]:
        """The rows that the guard ended in this thread's last call, each with its basin's name."""
        call = self._call()
        return {row: one.ending.basin for row, one in enumerate(call.rows if call else ()) if one.ending}

    def _checked_call(self, rows: int) -> Call:
        caller, call = find_caller(), self._call()
        if caller.method not in (Method.PLAIN, Method.CUSTOM):
            raise TipGuardError(
                "The guard's stopping criterion cannot end a beam or a draft. Use greedy decoding or "
                "sampling, or leave the criterion out and check guard.reports_for(output)."
            )
        if call is None or not call.is_run_by(caller):
            raise TipGuardError(
                "The stopping criterion reads what its guard has seen, so give `generate` both: "
                "logits_processor=[guard], stopping_criteria=[guard.stopping_criterion()]."
            )
        if rows > 1 and caller.method is Method.PLAIN and not call.layout.ends:
            raise TipGuardError(
                "`generate` can end one row of a batch only if it has an end token. Pass `eos_token_id`."
            )
        return call

    def __call__(self, input_ids: Tensor, scores: object = None, **_: object) -> Any:
        """Which rows, `(rows,)`, have tipped."""
        call = self._checked_call(len(input_ids))
        for reply in (reply for reply in call.replies.suspects if not reply.ending):
            reply.taken = int(input_ids[call.rows.index(reply), -1])
            reply.ending = call.replies.judge.tipped(reply)
        # A row whose fallback is being written ends by itself.
        ended = [reply.ending is not None and not reply.ending.tokens for reply in call.rows]
        return torch.tensor(ended, device=input_ids.device)
