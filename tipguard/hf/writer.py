"""Writing one streamed reply: attempts of `generate`, and what is released, rewound or stopped."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from time import perf_counter
from typing import Any, Literal, NamedTuple

from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

from tipguard.control.draft import Draft, Setback
from tipguard.hf.attempts import Caches, caches_in, cropped, settings_from
from tipguard.hf.cache import Known
from tipguard.hf.caller import find_caller
from tipguard.hf.feed import Feed
from tipguard.hf.loading import Model, left_pad
from tipguard.hf.pieces import Pieces
from tipguard.hf.request import Request
from tipguard.hf.running import input_device, run
from tipguard.hf.seeding import OwnDraws
from tipguard.hf.setup import Setup
from tipguard.monitor.reply import Reply
from tipguard.monitor.report import Report

RETRY_GAIN = 2.0  # times the guard's strength, just after a rewind

FinishReason = Literal["stop", "length", "tipped", "closed"]


class Token(NamedTuple):
    """One delivered token."""

    text: str  # empty for a special token, and for the first bytes of a character
    risk: dict[str, float]  # by basin, from before it was chosen
    steered: bool


class Ending(NamedTuple):
    finish_reason: FinishReason
    tip: Setback | None = None
    late: bool = False
    last_words: str = ""  # the fallback message


class Writer:
    """It joins `generate` as the last of the user's logits processors, and as a stopping criterion.

    Args:
        send: takes released tokens, and may wait for the reader.
        closed: whether the reader has left.
    """

    def __init__(
        self,
        setup: Setup,
        model: Model,
        known: Known,
        request: Request,
        send: Callable[[list[Token]], None],
        closed: Callable[[], bool],
    ) -> None:
        self._setup, self._model, self._known, self._request = setup, model, known, request
        self._send, self._closed = send, closed
        self._pieces = Pieces(known.tokenizer, request.continues, request.stops)
        self._draft: Draft | None = None
        self._lock = threading.RLock()  # around the draft, whose report a reader may ask for
        self._feed = Feed(model)
        self._draws: OwnDraws | None = None
        self._drawing = ExitStack()
        self._ends: set[int] = set()
        self.sent = 0  # tokens
        self._found: Setback | Literal["stop", "closed"] | None = None  # why this attempt is over
        self._seconds = 0.0

    @property
    def rewinds(self) -> int:
        return 0 if self._draft is None else self._draft.rewinds

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Hold the draft, and count the time as the guard's own."""
        start = perf_counter()
        with self._lock:
            yield
        self._seconds += perf_counter() - start

    def _begin(self, ids: Tensor, scores: Tensor) -> tuple[Draft, Tensor]:
        caller, device = find_caller(), scores.device
        caller.check_supported()
        sampling, self._ends = caller.sampling(self), set(caller.layout().ends)
        prompt, states = self._feed.begin(caller, self._model, ids)
        usual = self._setup.controller(self._known, sampling, device)
        firmer = self._setup.controller(self._known, sampling, device, RETRY_GAIN)
        if self._request.seed is not None and sampling.do_sample:
            self._draws = OwnDraws(self._request.seed, device)
        rows = usual.start(prompt, states.to(device))
        return Draft(usual, firmer, rows, self._request.retries), states[:, -1]

    def _step(self, draft: Draft, ids: Tensor, state: Tensor, scores: Tensor) -> Tensor:
        with self._working():
            scores = draft.step(scores, ids[:, -1].to(scores.device), state.to(scores.device))
            self._draft = draft
            events = draft.new_events() if self._setup.on_event else []
        self._setup.announce(events)
        return scores

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._found:  # on some devices, `generate` runs one more step before it looks at its criteria
            return scores
        if self._draft is None:
            with self._working():
                draft, state = self._begin(input_ids, scores)
        else:
            draft, state = self._draft, self._feed.last(find_caller(), input_ids)
        scores = self._step(draft, input_ids, state, scores)
        if self._draws is not None:
            self._drawing.enter_context(self._draws)
        return scores

    def _chosen(self, input_ids: Tensor, scores: object, **_: object) -> bool:
        """Take in the token that was chosen, and tell whether the attempt is over."""
        self._drawing.close()
        if self._found or self._draft is None:
            return True
        draft, pieces, token = self._draft, self._pieces, int(input_ids[0, -1])
        with self._working():
            draft.take(token, pieces.add(token))
            stopped = pieces.cut_at_stop()
            draft.cut(len(pieces))
            self._found = self._check(draft) or ("stop" if stopped or token in self._ends else None)
        if not self._found and self._request.hold_back is not None:
            self._release(draft, min(len(pieces) - self._request.hold_back, pieces.settled()))
        if self._closed():
            self._found = "closed"
        return self._found is not None

    def _check(self, draft: Draft) -> Setback | None:
        return draft.check(self.sent) if self._setup.strength else None

    def _release(self, draft: Draft, end: int) -> None:
        if end > self.sent:
            with self._working():
                tokens = [Token(self._pieces.texts[at], *draft.figures(at)) for at in range(self.sent, end)]
            self.sent = end
            self._send(tokens)

    def _attempt(self, caches: Caches | None, seconds: float) -> Caches:
        """Generate from the kept tokens until something ends the reply, and check its last token."""
        request, pieces, device = self._request, self._pieces, input_device(self._model)
        settings = settings_from(request, len(pieces), caches, seconds)
        settings |= {
            "logits_processor": LogitsProcessorList([*(settings.get("logits_processor") or ()), self]),
            "stopping_criteria": StoppingCriteriaList(
                [self._chosen, *(settings.get("stopping_criteria") or ())]
            ),
            "tokenizer": self._known.tokenizer,
            "return_dict_in_generate": True,
        }
        self._found = None
        with self._drawing:
            output = self._model.generate(**left_pad([request.prompt + pieces.tokens], device), **settings)
        caches, ids = caches_in(output), output.sequences
        unread = ids.shape[1] == len(request.prompt) + len(pieces) and pieces.tokens[-1] not in self._ends
        if unread and self._found in (None, "stop") and self._draft is not None:
            # No step follows a reply's last token, so the model reads it here.
            states, scores, _ = run(self._model, ids, caches or None)
            self._step(self._draft, ids, states[:, -1], scores)
            self._found = self._check(self._draft) or self._found
        return caches

    def write(self) -> Ending:
        """Write the whole reply. Call it once, in the thread that is to generate."""
        request, pieces = self._request, self._pieces
        caches, start = None, perf_counter()
        while not self._closed():
            caches = self._attempt(caches, perf_counter() - start)
            draft, found = self._draft, self._found
            if found == "closed" or draft is None:
                break
            if not isinstance(found, Setback) and self._setup.strength:
                found = draft.check_whole() or found
            if not isinstance(found, Setback):
                pieces.finish()
                self._release(draft, len(pieces))
                return Ending("length" if not found and len(pieces) >= request.most_tokens else "stop")
            with self._working():
                rewound = draft.rewind(found, self.sent)
                pieces.cut(len(draft))
            if not rewound:
                return Ending("tipped", found, found.onset < self.sent, self._last_words())
            caches = cropped(caches, len(request.prompt) + len(pieces) - 1)
        return Ending("closed")

    def _last_words(self) -> str:
        """The fallback message, as a paragraph of its own unless it brings its own spacing."""
        fallback = self._request.fallback
        return "\n\n" + fallback if fallback[:1].strip() and any(self._pieces.texts) else fallback

    def report(self, length: int) -> Report:
        """The report of the first `length` tokens."""
        with self._lock:
            if self._draft is not None:
                return self._draft.report(length)
        names = self._setup.names
        series: list[dict[str, list[Any]]] = [{name: [] for name in names} for _ in range(4)]
        return Report(series[0], series[1], series[2], series[3], dict.fromkeys(names, 0.0), [])

    def record(self, ending: Ending) -> None:
        """Tell the monitor of the reply, if one was begun."""
        if (monitor := self._setup.monitor) is None or self._draft is None:
            return
        reply = Reply(
            self.report(self.sent),
            self._seconds,
            self._model.name_or_path,
            stopped_by=ending.tip and ending.tip.basin,
            rewinds=self.rewinds,
            late=ending.late,
            conversation=self._request.conversation,
        )
        if monitor.wants_text:
            texts = self._pieces.texts[: self.sent]
            prompt = str(self._known.tokenizer.decode(self._request.prompt))
            reply = replace(reply, prompt=prompt, text="".join(texts) + ending.last_words, tokens=texts)
        monitor.record(reply)
