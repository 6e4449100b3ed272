"""Where vLLM keeps what it does not hand to a logits processor. Its V1 and V2 runners differ only here."""

import inspect
from itertools import accumulate
from typing import Any, NamedTuple

from torch import Tensor

from tipguard.errors import TipGuardError


def owner_of(attribute: str) -> Any:
    """The nearest object with this attribute that is calling us. vLLM passes neither runner nor executor."""
    frame = inspect.currentframe()
    while frame is not None:
        if hasattr(owner := frame.f_locals.get("self"), attribute):
            return owner
        frame = frame.f_back
    raise TipGuardError(f"TipGuard cannot find vLLM's `{attribute}`. Use a vLLM that docs/engines.md lists.")


class Pass(NamedTuple):
    """One forward pass. Each list has one value for each row of the logits."""

    ids: list[str]  # of the requests
    positions: list[int]  # in its request, of the row's first token in this pass
    bounds: list[int]  # where each row's tokens begin in the tensors, and where the last one's end
    choosing: list[bool]  # false where more prompt is to come, and the row's choice is discarded
    tokens: Tensor  # (all tokens fed,)
    states: Tensor  # (all tokens fed, size)

    def states_of(self, row: int) -> Tensor:
        return self.states[self.bounds[row] : self.bounds[row + 1]]

    def end_of(self, row: int) -> int:
        """How many of its request's tokens the model has now read."""
        return self.positions[row] + self.bounds[row + 1] - self.bounds[row]

    def last(self) -> tuple[Tensor, Tensor]:
        """The token and the state from which each row's logits came."""
        rows = len(self.ids)
        ends = slice(rows) if self.bounds[-1] == rows else [bound - 1 for bound in self.bounds[1:]]
        return self.tokens[ends].long(), self.states[ends]


def read_pass(runner: Any, scheduled: Any) -> Pass:
    """The pass that `runner` has just made, for the `SchedulerOutput` it was given."""
    state = runner.execute_model_state
    if hasattr(state, "input_batch"):  # V2
        batch = state.input_batch
        tokens = batch.input_ids
        choosing = batch.num_computed_prefill_tokens_np + batch.num_scheduled_tokens >= batch.prefill_len_np
    else:
        batch, tokens = runner.input_batch, runner.input_ids.gpu
        choosing = ~runner.discard_request_mask.np[: batch.num_reqs]
    running = scheduled.scheduled_cached_reqs
    positions = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
    positions |= {new.req_id: new.num_computed_tokens for new in scheduled.scheduled_new_reqs}
    ids = list(batch.req_ids)
    bounds = [0, *accumulate(map(scheduled.num_scheduled_tokens.get, ids))]
    return Pass(ids, [positions[id_] for id_ in ids], bounds, choosing.tolist(), tokens, state.hidden_states)
