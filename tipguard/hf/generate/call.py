"""Driving `Replies` from `generate`, or from a loop of the user's own: the logits processor and its calls."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor

from tipguard.control.reply import Reply
from tipguard.errors import TipGuardError
from tipguard.hf.calibration.profile import Prepared
from tipguard.hf.forward.tap import Cursor, attach
from tipguard.hf.generate.caller import Caller, Method, find_caller
from tipguard.hf.generate.prompt import read_prompts
from tipguard.hf.paged.call import PagedCall
from tipguard.model.sampling import Sampling
from tipguard.monitor.report import Event

REMEMBERED_CALLS = 64  # calls, over all threads, that `reports_for` can still answer for


class Call:
    """One call's replies, one for each row. Beams change places, and assisted decoding takes steps back."""

    def __init__(
        self, prepared: Prepared, caller: Caller, sampling: Sampling, ids: Tensor, like: Tensor
    ) -> None:
        self.method, self.layout, self.identity = caller.method, caller.layout(), caller.identity()
        self.vocabulary, self.replies = prepared.vocabulary, prepared.replies(like.device, self.layout.ends)
        self.cursor: Cursor | None = Cursor(attach(prepared.model))  # until its thread begins another call
        prompts = read_prompts(self.cursor, caller, prepared.model, ids)
        reach = None if caller.method is Method.ASSISTED else 0
        self.rows = [self.replies.open(one, sampling, window=own, reach=reach) for one, own in prompts]
        self.earlier: list[Reply] = []  # the beams of earlier steps, any of which may have finished
        self.prompt = self._ids = ids.clone()
        self.lock = threading.RLock()  # a finaliser may ask for the outcome at any moment
        self._first: Tensor | None = torch.stack([window[-1] for _, window in prompts])
        self._parents: list[int] | None = None  # of the coming step's rows, where they may change places

    def _continued(self, ids: Tensor) -> list[int] | None:
        """For each row of `ids`, the row of the last step that it continues; `None` if some row has none."""
        if ids.shape != (len(self._ids), self._ids.shape[1] + 1):
            return None
        beams = self.method is Method.BEAMS
        group, start = (self.layout.beams, self.prompt.shape[1]) if beams else (len(ids), 0)
        new, old = (part[:, start:].unflatten(0, (-1, group)) for part in (ids[:, :-1], self._ids))
        same = (new[:, :, None] == old[:, None]).all(-1)
        if not beams and not same.any(-1).all():
            return None
        first = torch.arange(0, len(ids), group, device=ids.device)[:, None]
        parents: list[int] = (same.byte().argmax(-1) + first).flatten().tolist()
        return parents

    def is_run_by(self, caller: Caller) -> bool:
        """Whether `caller` is the loop of `generate` that makes this call, or both are the user's own."""
        return caller.method is self.method and caller.identity() is self.identity

    def takes(self, caller: Caller, ids: Tensor) -> bool:
        """Whether the step after `ids` belongs to this call. Ask before each step but the first."""
        if not self.is_run_by(caller):
            return False
        if self.method in (Method.CUSTOM, Method.BEAMS):
            self._parents = self._continued(ids)
        return self.method is not Method.CUSTOM or self._parents is not None

    def _follow(self, ids: Tensor, new_pass: bool) -> None:
        """Bring each row's reply to where `ids` stand."""
        ahead = ids.shape[1] - self._ids.shape[1]
        back = self.method is Method.ASSISTED and ahead < 1
        if not (ahead == 1 or back) or len(ids) != len(self.rows):
            raise TipGuardError(
                "The guard was called twice for one token, or not at all for the one before. "
                "Put each guard in `logits_processor` once, and let every step run it."
            )
        if self.method is Method.ASSISTED:
            (reply,) = self.rows
            self.replies.rewind(reply, ids.shape[1] - self.prompt.shape[1])
            while new_pass and len(reply.history) > 1:
                reply.history.popleft()
        elif self._parents and (self.method is Method.BEAMS or self._parents != list(range(len(ids)))):
            before, self.rows = self.rows, [self.replies.fork(self.rows[row]) for row in self._parents]
            for reply in before:
                reply.history.clear()
            self.earlier += before if self.method is Method.BEAMS else ()

    def step(self, caller: Caller, ids: Tensor, scores: Tensor) -> Tensor:
        """Guard the token after `ids`."""
        with self.lock:
            states, self._first = self._first, None
            if states is None:
                assert self.cursor is not None
                read, drafted = self.cursor.read, caller.drafted(ids)
                states = self.cursor.last(ids, None if drafted is None else drafted.shape[1])
                self._follow(ids, self.cursor.read is not read)
            device = scores.device
            scores = self.replies.step(
                self.rows, ids[:, -1].to(device), states.to(device), scores, caller.live
            )
            # A loop of the user's own may go on to overwrite its tensor.
            self._ids = ids.clone() if self.method is Method.CUSTOM else ids
        return scores


class _Thread(threading.local):
    call: Call | None = None  # the one that this thread is in, or made last
    paged: PagedCall | None = None  # in its place, if that was continuous batching
    token: object = None  # lives until the thread begins another


class CallFollower(LogitsProcessor, ABC):
    """A logits processor that tells its calls apart, in any number of threads. A copy has none of them."""

    def __init__(self, on_event: Callable[[Event], object] | None) -> None:
        self._on_event, self._thread = on_event, _Thread()
        self._calls: deque[Call | PagedCall] = deque(maxlen=REMEMBERED_CALLS)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_thread": None, "_calls": deque(maxlen=REMEMBERED_CALLS)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _thread=_Thread())

    def _forget(self) -> None:
        """This thread begins another call."""
        if (call := self._thread.call) is not None:
            call.cursor = None
        self._thread.call = self._thread.paged = self._thread.token = None

    @abstractmethod
    def _begin(self, caller: Caller, ids: Tensor, scores: Tensor) -> Call: ...

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Return the scores, `(rows, vocabulary)`, from which to choose the token after `input_ids`."""
        caller, call = find_caller(), self._thread.call
        if caller.method is Method.DRAFT:
            return scores
        if call is not None and call.takes(caller, input_ids):
            scores = call.step(caller, input_ids, scores)
        else:
            self._forget()
            call = self._begin(caller, input_ids, scores)
            scores = call.step(caller, input_ids, scores)
            self._thread.call = call
            self._calls.append(call)
        if self._on_event is not None:
            for event in call.replies.events(call.rows):
                self._on_event(event)
        return scores
