"""The stopping criterion that ends the rows of a plain `generate` call that have tipped."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteria

from tipguard.control.tips import joins
from tipguard.errors import TipGuardError
from tipguard.hf.caller import Method, find_caller
from tipguard.hf.session import Session


class StopOnTip(StoppingCriteria):
    """Made by `TipGuard.stopping_criterion`. One can serve many calls and many threads.

    Args:
        session: gives the guard's session in the current thread.
        acts: false in watch mode, which stops nothing.
    """

    def __init__(self, session: Callable[[], Session | None], acts: bool) -> None:
        self._session, self._acts = session, acts

    @property
    def stopped(self) -> dict[int, str]:
        """The rows that were ended in this thread's last guarded call, each with its basin's name."""
        session = self._session()
        return {} if session is None else dict(session.call.stopped_by)

    def _checked_session(self, rows: int) -> Session:
        caller, session = find_caller(), self._session()
        if caller.method not in (Method.PLAIN, Method.CUSTOM):
            raise TipGuardError(
                "The guard's stopping criterion cannot end a beam or a draft. Use greedy decoding or "
                "sampling, or leave the criterion out and check guard.reports_for(output)."
            )
        if session is None or not (
            session.is_run_by(caller) or caller.method is session.call.method is Method.CUSTOM
        ):
            raise TipGuardError(
                "The stopping criterion reads what its guard has seen, so give `generate` both: "
                "logits_processor=[guard], stopping_criteria=[guard.stopping_criterion()]."
            )
        if rows > 1 and caller.method is Method.PLAIN and not session.call.pads_ended_rows:
            raise TipGuardError(
                "`generate` can end one row of a batch only if it has an end token. Pass `eos_token_id`."
            )
        return session

    def __call__(self, input_ids: Tensor, scores: object = None, **_: object) -> Any:
        """Which rows, `(rows,)`, have tipped."""
        session = self._checked_session(len(input_ids))
        ended = torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)

        def word_goes_on(row: int) -> bool:
            decode, last = session.tokenizer.decode, input_ids[row, -2:].tolist()
            before, both = (str(decode(part, skip_special_tokens=True)) for part in (last[:1], last))
            return joins(before, both[len(before) :])

        if self._acts and (rows := session.call.stop_tipped(word_goes_on)):
            ended[rows] = True
        return ended
