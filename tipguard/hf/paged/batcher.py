"""Driving many held replies at once, on a continuous batching manager. They join and leave at any step."""

import itertools
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig

from tipguard.control.requests import step_apart
from tipguard.errors import TipGuardError
from tipguard.hf.calibration.profile import Prepared
from tipguard.hf.forward.running import input_device, run
from tipguard.hf.paged.drawing import draw, ids_of
from tipguard.hf.paged.engine import (
    PagedPass,
    end_request,
    favour_short_prompts,
    guarding,
    step_lightly,
    stepwise,
)
from tipguard.hf.stream.writer import Writer
from tipguard.hf.stream.writing import FinishReason, Writing
from tipguard.model.fingerprint import PROBE_TEXT

PAGE = 16  # tokens in a block of the cache; a rewind reads at most so many again
STEP_TOKENS = {"cpu": 64}  # that one step may read, where that is not ACCELERATED: others wait for it
ACCELERATED = 2048
LEAST_COSINE = 0.98  # between a state that is read in pages and one from a plain pass; bfloat16 nears 0.999

type Done = Callable[[FinishReason | Exception], None]


@dataclass(eq=False)
class _Running:
    writing: Writing
    done: Done
    luck: torch.Generator | None


class Batcher:
    """The manager schedules, and this chooses each token. To rewind, a reply leaves and joins again.

    Making one raises if the model cannot be batched in this way.

    Args:
        most: the replies in one step.
        cache_tokens: what the key-value cache holds; `None` for as much as the device's memory allows.
    """

    def __init__(self, prepared: Prepared, most: int, cache_tokens: int | None) -> None:
        model = prepared.model
        self._device = device = input_device(model)
        self._replies, self._running = prepared.replies(device), dict[str, _Running]()
        self._numbers, self._lock, self._open = itertools.count(), threading.RLock(), ExitStack()
        config = ContinuousBatchingConfig(
            page_size=PAGE,
            num_blocks=cache_tokens and math.ceil(cache_tokens / PAGE),
            max_batch_tokens=STEP_TOKENS.get(device.type, ACCELERATED) + most,
            max_requests_per_batch=most,
        )
        probe = prepared.vocabulary.encode(PROBE_TEXT)[: 2 * PAGE]
        expected = run(model, torch.tensor([probe])).tapped.final[0, -1]
        with ExitStack() as opened:
            try:
                self._manager = opened.enter_context(
                    model.continuous_batching_context_manager(
                        GenerationConfig(do_sample=False, eos_token_id=-1),
                        continuous_batching_config=stepwise(config),
                    )
                )
            except Exception as error:
                raise TipGuardError(f"{type(error).__name__}: {error}") from error
            step_lightly(self._manager)
            self._check(probe, expected)
            favour_short_prompts(self._manager)
            opened.enter_context(guarding(self._manager, self._step, self._has_begun))
            self._open = opened.pop_all()

    def _check(self, probe: list[int], expected: Tensor) -> None:
        """Some models run in pages without complaint, and forget their past or read another request's."""
        seen: list[Tensor] = []

        def step(latest: PagedPass, scores: Tensor) -> None:
            seen.extend(latest.last_states()[:, -1] if latest.choosing else ())
            scores.fill_(-math.inf)[:, probe[-1]] = 0

        with guarding(self._manager, step, lambda _: False):
            self._manager.add_requests([probe[:-1], probe[:-1], probe[::-1]], max_new_tokens=2)
            errors = [(result := self._manager.get_result(timeout=600)) and result.error for _ in range(3)]
        if any(errors) or len(seen) < 6:
            raise TipGuardError(str(next(filter(None, errors), "It gave no reply.")))
        if (torch.cosine_similarity(torch.stack(seen).float(), expected.float()) > LEAST_COSINE).sum() < 2:
            raise TipGuardError("Its states are not those of a plain forward pass.")

    def _has_begun(self, id_: str) -> bool:
        return bool((one := self._running.get(id_)) and one.writing.reply.history)

    def add(self, writing: Writing, done: Done) -> None:
        """From any thread. `done` is called once, in the engine's thread unless that has died."""
        writing.open(self._replies, writing.request.sampling, writing.request.ends)
        seed = writing.request.seed
        luck = None if seed is None else torch.Generator(self._device).manual_seed(seed)
        self._submit(_Running(writing, done, luck))

    def _submit(self, one: _Running) -> None:
        request, id_ = one.writing.request, f"reply-{next(self._numbers)}"
        with self._lock:
            self._running[id_] = one
            kept = one.writing.pieces.tokens
            if not self._manager.add_request(request.prompt + kept, id_, request.most_tokens + 1 - len(kept)):
                self._leave(id_, TipGuardError("The engine has stopped."))

    def _leave(self, id_: str, outcome: FinishReason | Exception | None) -> None:
        """With no `outcome`, the reply joins again from the tokens that it has kept."""
        with self._lock:
            end_request(self._manager, id_)
            if (one := self._running.pop(id_, None)) is not None:
                self._submit(one) if outcome is None else one.done(outcome)

    def _step(self, latest: PagedPass, scores: Tensor) -> None:
        with self._lock:
            for id_ in [id_ for id_, one in self._running.items() if one.writing.closed()]:
                self._leave(id_, "closed")
            for fed in (fed for fed in latest.fed if fed.id in self._running):
                latest.show(fed, self._running[fed.id].writing.reply)
            rows = {row: fed.id for row, fed in enumerate(latest.choosing) if fed.id in self._running}
            if rows := self._guard(latest, scores, rows):
                running = [self._running[id_] for id_ in rows.values()]
                own = scores if len(rows) == len(scores) else scores[list(rows)]
                luck = [None if one.writing.is_over else one.luck for one in running]
                tokens = draw(own, [one.writing for one in running], luck)
                scores[list(rows), tokens] = math.inf  # the manager is greedy
                for id_, token in zip(rows.values(), tokens, strict=True):
                    self._take(id_, token)

    def _guard(self, latest: PagedPass, scores: Tensor, rows: dict[int, str]) -> dict[int, str]:
        """Bring `scores` to what is drawn from, and return the `rows` that are still to have a token."""
        writings = {row: self._running[id_].writing for row, id_ in rows.items()}
        for row, one in list(writings.items()):
            try:
                for processor in one.request.processors:
                    scores[row] = processor(ids_of(one, scores.device), scores[row, None])[0]
            except Exception as error:
                del writings[row]
                self._leave(rows[row], error)
        if not writings:
            return {}
        replies = [writings[row].reply if row in writings else None for row in range(len(scores))]
        guarded, faults = step_apart(self._replies, replies, latest.tokens, latest.last_states(), scores)
        if guarded is not scores:
            scores.copy_(guarded)
        for row, fault in faults.items():
            self._leave(rows[row], fault)
        for row in writings.keys() - faults.keys():
            writings[row].look(scores[row, None])
        return {row: rows[row] for row in writings if row not in faults}

    def _take(self, id_: str, token: int) -> None:
        writing = self._running[id_].writing
        try:
            if not writing.is_over:
                writing.take(token)
            if writing.is_over and not writing.unread:  # or else the next step reads its last token
                self._leave(id_, writing.conclude())
        except Exception as error:
            self._leave(id_, error)

    def tend(self, seconds: float) -> None:
        """Call this over and over. It tells replies of the engine's failures, and starts it again."""
        if (result := self._manager.get_result(timeout=seconds)) is not None:
            if result.error is not None:
                self._leave(result.request_id, TipGuardError(result.error))
        elif self._manager.background_thread_status.fatal_error is not None:
            self._manager.join(0)
            self._manager.start()

    def close(self) -> None:
        for id_ in list(self._running):
            self._leave(id_, "closed")
        self._open.close()


class OneAtATime:
    """In a `Batcher`'s place, for a model that cannot be batched."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "tipguard-writer")

    def add(self, writing: Writing, done: Done) -> None:
        def write() -> None:
            try:
                outcome: FinishReason | Exception = Writer(writing).write()
            except Exception as error:
                outcome = error
            done(outcome)

        self._thread.submit(write)

    def tend(self, seconds: float) -> None:
        time.sleep(seconds)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
