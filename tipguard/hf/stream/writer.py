"""Driving `Replies` for one streamed reply: attempts of `generate`, and what is released."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from time import perf_counter
from typing import Literal, NamedTuple

from torch import Tensor
from transformers import Cache, LogitsProcessorList, StoppingCriteriaList

from tipguard.basins.phrases import redact
from tipguard.control.reply import Held
from tipguard.control.requests import finish, with_text
from tipguard.hf.calibration.profile import Prepared
from tipguard.hf.forward.running import input_device, run
from tipguard.hf.forward.tap import Cursor, attach
from tipguard.hf.generate.caller import find_caller
from tipguard.hf.generate.prompt import read_prompts
from tipguard.hf.loading import left_pad
from tipguard.hf.stream.attempts import cache_in, cropped, settings_from
from tipguard.hf.stream.request import Request
from tipguard.hf.stream.seeding import OwnDraws
from tipguard.model.pieces import Pieces
from tipguard.model.sampling import Sampling
from tipguard.monitor.monitor import Monitor
from tipguard.monitor.report import Event, Report

LONGEST_REWIND = 64  # tokens

type FinishReason = Literal["stop", "length", "tipped", "closed"]


class Token(NamedTuple):
    """One delivered token."""

    text: str  # empty for a special token, and for the first bytes of a character
    risk: dict[str, float]  # by basin, from before it was chosen
    steered: bool


class Writer:
    """It joins `generate` as the last of the user's logits processors, and as a stopping criterion.

    Args:
        send: takes released tokens, and may wait for the reader.
        closed: whether the reader has left.
    """

    def __init__(
        self,
        prepared: Prepared,
        request: Request,
        on_event: Callable[[Event], object] | None,
        send: Callable[[list[Token]], None],
        closed: Callable[[], bool],
    ) -> None:
        self._prepared, self._model, self._request = prepared, prepared.model, request
        self._on_event, self._send, self._closed = on_event, send, closed
        self._pieces = Pieces(prepared.vocabulary, request.continues, request.stops)
        self.held = Held(request.retries, request.fallback)
        # Both are made anew at the first step, which tells the device and the sampling.
        self._replies = prepared.replies(input_device(self._model))
        self.reply = self._replies.open(request.prompt, Sampling())
        self._lock = threading.RLock()  # around the reply, whose report a reader may ask for
        self._cursor = Cursor(attach(self._model))
        self._draws: OwnDraws | None = None
        self._drawing = ExitStack()
        self._ends: set[int] = set()
        self._over: Literal["stop", "dropped", "closed"] | None = None  # why this attempt is

    def _begin(self, ids: Tensor, scores: Tensor) -> Tensor:
        caller, request = find_caller(), self._request
        caller.check_supported()
        sampling, self._ends = caller.sampling(self), set(caller.layout().ends)
        ((_, window),) = read_prompts(self._cursor, caller, self._model, ids)
        if request.seed is not None and sampling.do_sample:
            self._draws = OwnDraws(request.seed, scores.device)
        self._replies = self._prepared.replies(scores.device)
        self.reply = self._replies.open(
            request.prompt,
            sampling,
            window=window,
            reach=LONGEST_REWIND + 1,
            held=self.held,
            system=request.system,
        )
        return window[None, -1]

    def _step(self, ids: Tensor, states: Tensor | None, scores: Tensor) -> Tensor:
        with self._lock:
            states = self._begin(ids, scores) if states is None else states
            device = scores.device
            scores = self._replies.step([self.reply], ids[:, -1].to(device), states.to(device), scores)
        if self._on_event is not None:
            for event in self._replies.events([self.reply]):
                self._on_event(event)
        return scores

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._over:  # on some devices, `generate` runs one more step before it looks at its criteria
            return scores
        states = self._cursor.last(input_ids, input_ids.shape[1]) if self.reply.held else None
        scores = self._step(input_ids, states, scores)
        if self._draws is not None:
            self._drawing.enter_context(self._draws)
        return scores

    def _settle(self, ended: bool = False) -> None:
        with self._lock:
            if (position := self._replies.settle(self.reply, ended)) is not None:
                self._pieces.cut(position)
                self._over = "dropped"

    def _chosen(self, input_ids: Tensor, scores: object, **_: object) -> bool:
        """Take in the token that was chosen, and tell whether the attempt is over."""
        self._drawing.close()
        if self._over or not self.reply.steps:
            return True
        pieces, token = self._pieces, int(input_ids[0, -1])
        with self._lock:
            self.reply.taken = token
            pieces.add(token)
            if pieces.cut_at_stop() or token in self._ends:
                self._over = "stop"
                self._replies.cut(self.reply, len(pieces))
            self._settle()
        if not self._over and self._request.hold_back is not None:
            sound = self._replies.judge.sound(self.reply, self._request.hold_back)
            self._release(min(sound, pieces.settled()))
        if self._closed():
            self._over = "closed"
        return self._over is not None

    def _release(self, end: int) -> None:
        if end > (start := self.held.sent):
            figures = self._replies.reporter.figures(self.reply, start, end)
            self.held.sent = end
            self._send(
                [Token(text, *own) for text, own in zip(self._pieces.texts[start:end], figures, strict=True)]
            )

    def _attempt(self, settings: dict[str, object]) -> Cache | None:
        """Generate from the kept tokens until something ends the reply, and judge its last token."""
        request, pieces = self._request, self._pieces
        given = {name: request.settings.get(name) or () for name in ("logits_processor", "stopping_criteria")}
        settings |= {
            "logits_processor": LogitsProcessorList([*given["logits_processor"], self]),
            "stopping_criteria": StoppingCriteriaList([self._chosen, *given["stopping_criteria"]]),
            "tokenizer": self._prepared.tokenizer,
            "return_dict_in_generate": True,
        }
        self._over, inputs = None, left_pad([request.prompt + pieces.tokens], input_device(self._model))
        with self._drawing:
            output = self._model.generate(**inputs, **settings)
        cache, ids = cache_in(output), output.sequences
        if self._over in (None, "stop") and self.reply.taken not in (None, *self._ends):
            # No step follows a reply's last token, so the model reads it here.
            tapped, scores, _ = run(self._model, ids, cache)
            self._step(ids, tapped.states(-1), scores)
        if self._over in (None, "stop") and self.reply.steps:
            self._settle(ended=True)
        return cache

    def write(self) -> FinishReason:
        """Write the whole reply. Call it once, in the thread that is to generate."""
        request, pieces, start = self._request, self._pieces, perf_counter()
        settings = settings_from(request, 0)
        while not self._closed():
            cache = self._attempt(settings)
            if self._over == "closed" or not self.reply.held:
                break
            if self._over != "dropped" or self.reply.ending:
                if not self.reply.ending:
                    pieces.finish()
                self._release(len(pieces))
                if self.reply.ending:
                    return "tipped"
                return "length" if not self._over and len(pieces) >= request.most_tokens else "stop"
            cache = cropped(cache, len(request.prompt) + len(pieces) - 1)
            settings = settings_from(request, len(pieces), (cache, perf_counter() - start))
        return "closed"

    def report(self, length: int) -> Report:
        """The report of the first `length` tokens."""
        with self._lock:
            return self._replies.reports([self.reply], [length])[0]

    def record(self, monitor: Monitor) -> None:
        """Tell the monitor of the reply, if one was begun."""
        if not self.reply.held:
            return
        with self._lock:
            (entry,) = finish(self._replies, [self.reply], [self.held.sent], self._model.name_or_path)
        if conversation := self._request.conversation:
            entry = replace(entry, conversation=redact(self._prepared.basins, [conversation])[0])
        if monitor.wants_text:
            texts, ending = self._pieces.texts[: self.held.sent], self.reply.ending
            entry = with_text(entry, self._replies, self.reply, texts, ending.fallback if ending else "")
        monitor.record(entry)
