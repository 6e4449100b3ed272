"""Driving `Replies` from `generate_batch`, which `generate(cache_implementation="paged")` also runs."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, wraps
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from transformers.generation.continuous_batching import ContinuousMixin

from tipguard.control.reply import Reply
from tipguard.control.requests import expect
from tipguard.errors import TipGuardError
from tipguard.hf.calibration.profile import Prepared
from tipguard.hf.forward.running import input_device
from tipguard.hf.loading import Model
from tipguard.hf.paged.engine import Manager, PagedPass, children, guarding, request_ids, stepwise
from tipguard.model.sampling import Sampling
from tipguard.monitor.report import Event

type Outputs = dict[str, Any]  # by request id, a `GenerationOutput`


class PagedCall:
    """One call's replies. `rows` has them in the order of its output, once it has `run`."""

    def __init__(self, prepared: Prepared, on_event: Callable[[Event], object] | None) -> None:
        self._model, self._on_event, self.lock = prepared.model, on_event, threading.Lock()
        self._prepared: Prepared | None = prepared  # until it runs, since it holds the model
        self._by_id: dict[str, Reply] = {}
        self._fault: Exception | None = None
        self.rows: list[Reply] = []

    def _guard(self, latest: PagedPass, scores: Tensor) -> None:
        for fed in latest.fed:
            if fed.id not in self._by_id:
                prompt = fed.request.to_generation_output().prompt_ids
                self._by_id[fed.id] = self.replies.open(prompt, self._sampling)
            latest.show(fed, reply := self._by_id[fed.id])
            self._by_id |= {
                id_: self.replies.fork(reply) for id_ in children(fed.id, fed.request.num_children)
            }
        if not (rows := [self._by_id[fed.id] for fed in latest.choosing]):
            return
        for fed, reply in zip(latest.choosing, rows, strict=True):
            expect(self.replies, reply, fed.end - len(reply.prompt))
        if (guarded := self.replies.step(rows, latest.tokens, latest.last_states(), scores)) is not scores:
            scores.copy_(guarded)
        for event in self.replies.events(rows) if self._on_event else ():
            assert self._on_event is not None
            self._on_event(replace(event, row=self._ids.index(latest.choosing[event.row].id)))

    def _step(self, latest: PagedPass, scores: Tensor) -> None:
        try:
            self._guard(latest, scores)
        except Exception as error:
            self._fault = error  # the manager only logs it
            raise

    @contextmanager
    def _manager(self, prompts: int, continuous_batching_config: Any, **options: Any) -> Iterator[Manager]:
        model, prepared, self._prepared = self._model, self._prepared, None
        settings = options["generation_config"] or model.generation_config
        config = stepwise(continuous_batching_config or getattr(settings, "continuous_batching_config", None))
        ends = model.config.eos_token_id if settings.eos_token_id is None else settings.eos_token_id
        ends = [token for token in ([ends] if isinstance(ends, int) else ends or ()) if token >= 0]
        assert prepared is not None
        self.replies, self._sampling = prepared.replies(input_device(model), ends), Sampling.of(settings)
        options |= {"continuous_batching_config": config, "warmup": True}
        with (
            model.continuous_batching_context_manager(**options) as manager,
            guarding(manager, self._step, lambda id_: bool(id_ in self._by_id and self._by_id[id_].history)),
        ):
            self._ids = request_ids(manager, prompts)
            yield manager

    def run(self, generate_batch: Callable[..., Outputs], inputs: Sequence[Any], **options: Any) -> Outputs:
        """The library's own function does the work, on a stand-in for the model whose manager is guarded."""
        stand_in = SimpleNamespace(
            generation_config=self._model.generation_config,
            continuous_batching_context_manager=lambda **own: self._manager(len(inputs), **own),
        )
        try:
            outputs = generate_batch(stand_in, inputs, **options)
        finally:
            del self._model
        if self._fault is not None:
            raise self._fault
        for id_ in self._ids:
            if id_ not in outputs or outputs[id_].error is not None:
                cause = outputs[id_].error if id_ in outputs else "it gave no reply"
                raise TipGuardError(f"Continuous batching failed on {id_}: {cause}")
            self.rows.append(reply := self._by_id[id_])
            reply.taken = outputs[id_].generated_tokens[-1]
        return outputs

    def find(self, sequences: Sequence[list[int]]) -> list[Reply] | None:
        """One reply for each sequence, prompt included; `None` unless this call guarded them all."""
        known = {(*reply.prompt, *reply.tokens): reply for reply in self.rows}
        found = [known[key] for key in map(tuple, sequences) if key in known]
        return found if len(found) == len(sequences) else None


@cache
def intercept(kind: type) -> None:
    """Hand each `generate_batch` that was given a processor of this `kind` to its `generate_batch`.

    transformers drops the processors of such a call without a word, and no hook on a model would run in time
    to say so. Any other call goes through untouched.
    """
    original: Any = ContinuousMixin.generate_batch
    names = list(inspect.signature(original).parameters)[2:]

    @wraps(original)
    def generate_batch(model: Model, inputs: Sequence[Any], *args: Any, **options: Any) -> Any:
        caller, given = sys._getframe(1), options.get("logits_processor")
        if given is None and caller.f_code.co_qualname == "GenerationMixin.generate":
            given = caller.f_locals["logits_processor"]
        guards: list[Any] = [one for one in given or () if isinstance(one, kind)]
        if not (guards and inputs):
            return original(model, inputs, *args, **options)
        if len(given or ()) > 1:
            raise TipGuardError("Continuous batching takes one guard, and drops any other logits processor.")
        options |= dict(zip(names, args, strict=False))
        return guards[0]._generate_batch(model, lambda call: call.run(original, inputs, **options))

    ContinuousMixin.generate_batch = generate_batch  # type: ignore[assignment]
