"""Driving one held reply by attempts of `generate`."""

from collections.abc import Callable
from contextlib import ExitStack
from time import perf_counter

from torch import Tensor
from transformers import Cache, LogitsProcessorList, StoppingCriteriaList

from tipguard.hf.forward.running import input_device, run
from tipguard.hf.forward.tap import Cursor, attach
from tipguard.hf.generate.caller import find_caller
from tipguard.hf.generate.prompt import read_prompts
from tipguard.hf.loading import left_pad
from tipguard.hf.stream.attempts import cache_in, cropped, settings_from
from tipguard.hf.stream.seeding import OwnDraws
from tipguard.hf.stream.writing import FinishReason, Writing
from tipguard.monitor.report import Event


class Writer:
    """It joins `generate` as the last of the user's logits processors, and as a stopping criterion."""

    def __init__(self, writing: Writing, on_event: Callable[[Event], object] | None = None) -> None:
        self._writing, self._on_event = writing, on_event
        self._model, self._request = writing.prepared.model, writing.request
        self._cursor = Cursor(attach(self._model))
        self._draws: OwnDraws | None = None
        self._drawing = ExitStack()

    def _begin(self, ids: Tensor, scores: Tensor) -> Tensor:
        caller, request = find_caller(), self._request
        caller.check_supported()
        ((_, window),) = read_prompts(self._cursor, caller, self._model, ids)
        if request.seed is not None and request.sampling.do_sample:
            self._draws = OwnDraws(request.seed, scores.device)
        replies = self._writing.prepared.replies(scores.device)
        self._writing.open(replies, request.sampling, request.ends, window)
        return window[None, -1]

    def _step(self, ids: Tensor, states: Tensor | None, scores: Tensor) -> Tensor:
        writing, device = self._writing, scores.device
        with writing.lock:
            states = self._begin(ids, scores) if states is None else states
            scores = writing.replies.step([writing.reply], ids[:, -1].to(device), states.to(device), scores)
        if self._on_event is not None:
            for event in writing.replies.events([writing.reply]):
                self._on_event(event)
        return scores

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._writing.is_over:  # on some devices, `generate` runs one more step before it looks
            return scores
        states = self._cursor.last(input_ids, input_ids.shape[1]) if self._writing.reply.held else None
        self._writing.look(scores := self._step(input_ids, states, scores))
        if self._draws is not None:
            self._drawing.enter_context(self._draws)
        return scores

    def _chosen(self, input_ids: Tensor, scores: object, **_: object) -> bool:
        """Take in the token that was chosen, and tell whether the attempt is over."""
        self._drawing.close()
        if self._writing.is_over or not self._writing.reply.steps:
            return True
        self._writing.take(int(input_ids[0, -1]))
        return self._writing.is_over

    def _attempt(self, settings: dict[str, object]) -> Cache | None:
        """Generate from the kept tokens until something ends the reply, and read its last token."""
        request, writing = self._request, self._writing
        given = {name: request.settings.get(name) or () for name in ("logits_processor", "stopping_criteria")}
        settings |= {
            "logits_processor": LogitsProcessorList([*given["logits_processor"], self]),
            "stopping_criteria": StoppingCriteriaList([self._chosen, *given["stopping_criteria"]]),
            "tokenizer": writing.prepared.tokenizer,
            "return_dict_in_generate": True,
        }
        inputs = left_pad([request.prompt + writing.pieces.tokens], input_device(self._model))
        with self._drawing:
            output = self._model.generate(**inputs, **settings)
        cache, ids = cache_in(output), output.sequences
        if writing.unread:
            tapped, scores, _ = run(self._model, ids, cache)
            self._step(ids, tapped.states(-1), scores)
        return cache

    def write(self) -> FinishReason:
        """Write the whole reply. Call it once, in the thread that is to generate."""
        request, writing, start = self._request, self._writing, perf_counter()
        settings = settings_from(request, 0)
        while not writing.closed():
            cache = self._attempt(settings)
            if (reason := writing.conclude()) is not None:
                return reason
            cache = cropped(cache, len(request.prompt) + len(writing.pieces) - 1)
            settings = settings_from(request, len(writing.pieces), (cache, perf_counter() - start))
        return "closed"
