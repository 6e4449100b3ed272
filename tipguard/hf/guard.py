"""`TipGuard`, the logits processor."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import LogitsProcessor

from tipguard.basins import BUILT_IN
from tipguard.basins.base import AnyBasin
from tipguard.basins.sampling import Sampling
from tipguard.control.step import Controller, steering_strength
from tipguard.errors import TipGuardError
from tipguard.files import cache_root
from tipguard.hf import arguments
from tipguard.hf.cache import Known, prepare
from tipguard.hf.call import Call
from tipguard.hf.caller import Caller, Method, find_caller
from tipguard.hf.forecasting import default_sampling, forecast
from tipguard.hf.loading import Model, Prompt, Tokenizer
from tipguard.hf.request import FALLBACK, HOLD_BACK, RETRIES, make_request
from tipguard.hf.scoring import score
from tipguard.hf.session import Session
from tipguard.hf.setup import Setup
from tipguard.hf.stopping import StopOnTip
from tipguard.hf.streaming import Stream
from tipguard.hf.tap import language_model
from tipguard.monitor.monitor import Monitor
from tipguard.monitor.report import Event, Report

REMEMBERED_CALLS = 64  # calls, over all threads, that `reports_for` can still answer for
_NEVER_CALLED = "Continuous batching drops logits processors, so it is never guarded."


class _Thread(threading.local):
    """The call that this thread is in, or made last."""

    session: Session | None = None


class TipGuard(LogitsProcessor):
    """Forecasts when a reply will tip into a loop, noise or abuse, and steers it away.

    The first use on a model calibrates the guard, and caches the result. One guard can serve many calls
    and many threads.

    Args:
        model: a causal language model. Left out, it is the model whose `generate` calls the guard.
        tokenizer: the model's tokenizer. Left out, it is loaded by the model's name.
        basins: what to guard against, from `"loop"`, `"noise"` and `"toxic"` (English only).
        mode: `"steer"`, or `"watch"` to report and leave every score as it is.
        strength: how early the guard steers. 0 is no guard. Above 1 it begins to alter sound text.
        on_event: called with each `Event` as it happens, in the generating thread.
        monitor: a `Monitor`, which is told of each reply when its call or stream ends.
        sampling: the settings that `forecast` assumes, and that a decoding loop of your own applies after
            the guard. Inside `generate`, its own settings are used.
        cache_dir: where calibrations are kept. By default `$TIPGUARD_CACHE`, or the user's cache folder.

    Example:
        >>> guard = TipGuard()
        >>> output = model.generate(**inputs, max_new_tokens=80, logits_processor=[guard])
        >>> guard.reports_for(output)[0].events
    """

    def __init__(
        self,
        model: Model | None = None,
        tokenizer: Tokenizer | None = None,
        *,
        basins: Iterable[str | AnyBasin] = tuple(BUILT_IN),
        mode: Literal["steer", "watch"] = "steer",
        strength: float = 1.0,
        on_event: Callable[[Event], object] | None = None,
        monitor: Monitor | None = None,
        sampling: Sampling | Mapping[str, Any] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        **unknown: None,
    ) -> None:
        arguments.check_options(tokenizer, on_event, monitor, cache_dir, unknown)
        strength = steering_strength(mode, strength)
        self._setup = Setup(arguments.as_basins(basins), strength, on_event, monitor)
        self._sampling = arguments.as_sampling(sampling)
        self._tokenizer = tokenizer
        self._cache_dir = cache_root() if cache_dir is None else Path(cache_dir).expanduser()
        self._thread = _Thread()
        self._calls: deque[Call] = deque(maxlen=REMEMBERED_CALLS)
        self._last_model: weakref.ref[Model] | None = None
        self._model = None if model is None else language_model(model)
        if self._model is not None:
            known = self._prepare(self._model)
            known.basins(self._setup.basins, torch.device("cpu"))  # refuses a basin fitted for another model
            self._tokenizer = known.tokenizer
            if isinstance(monitor, Monitor):
                monitor.expect(self._model.name_or_path, self._setup.names)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the settings and none of the calls."""
        return {**vars(self), "_thread": None, "_last_model": None, "_calls": deque(maxlen=REMEMBERED_CALLS)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _thread=_Thread())

    def _prepare(self, model: Model, tokenizer: Tokenizer | None = None) -> Known:
        return prepare(model, tokenizer if self._tokenizer is None else self._tokenizer, self._cache_dir)

    def _begin(self, caller: Caller, ids: Tensor, scores: Tensor) -> Session:
        if caller.method is Method.CUSTOM:
            model, sampling = self._model, self._sampling
            if model is None or sampling is None:
                raise TipGuardError(
                    "The guard was called outside the decoding loops of `generate`, so it cannot read "
                    "the model or settings. Give them: TipGuard(model, tokenizer, sampling=Sampling(...))."
                )
        else:
            model, sampling = language_model(caller.model), caller.sampling(self)
            if self._model is not None and model is not self._model:
                raise TipGuardError(
                    "This guard was made for another model. Make one for each, or use TipGuard()."
                )
            caller.check_supported()
        known, self._last_model = self._prepare(model, caller.tokenizer()), weakref.ref(model)
        return Session(self._setup, caller, model, known, sampling, ids, scores)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Return the scores, `(rows, vocabulary)`, from which to choose the token after `input_ids`."""
        since = 0.0 if self._setup.monitor is None else perf_counter()
        caller, session = find_caller(), self._thread.session
        if caller.method is Method.DRAFT:
            return scores
        if session is not None and session.takes(caller, input_ids):
            return session.step(caller, input_ids, scores, since)
        self._thread.session = None
        session = self._begin(caller, input_ids, scores)
        scores = session.step(caller, input_ids, scores, since)
        self._thread.session = session
        self._calls.append(session.call)
        return scores

    def stopping_criterion(self) -> StopOnTip:
        """A criterion that ends each row of `generate` one token after it tips. In watch mode it ends none.

        Example:
            >>> stop = guard.stopping_criterion()
            >>> output = model.generate(**inputs, logits_processor=[guard], stopping_criteria=[stop])
        """
        return StopOnTip(self._session, acts=self._setup.strength > 0)

    def _session(self) -> Session | None:
        return self._thread.session

    @property
    def reports(self) -> list[Report]:
        """One report per row of this thread's last greedy or sampled call, as seen while choosing.

        No step follows a reply's last token, so a tip on that token shows only in `reports_for`.
        """
        if self._thread.session is None:
            raise TipGuardError(
                "This guard has not run in this thread. Pass it to generate(logits_processor=[guard]); from "
                f"another thread, use guard.reports_for(output). {_NEVER_CALLED}"
            )
        return self._thread.session.call.reports()

    def reports_for(self, output: object) -> list[Report]:
        """One report per sequence that `generate` returned, last token included. Works from any thread."""
        sequences = arguments.as_sequences(output)
        own = [] if self._thread.session is None else [self._thread.session.call]
        for call in (*own, *reversed(self._calls.copy())):
            if (reports := call.reports_for(sequences)) is not None:
                return reports
        raise TipGuardError(
            f"This output did not come from any of the guard's last {REMEMBERED_CALLS} calls. Pass the whole "
            f"output, prompt included, of generate(logits_processor=[guard]). {_NEVER_CALLED}"
        )

    def forecast(self, prompts: Prompt | Iterable[Prompt]) -> list[Report]:
        """A report of one step for each prompt, before anything is generated.

        A prompt is a string or a list of chat messages. The reply is taken to be sampled as `sampling=`
        says, or else as the model's own generation config does.
        """
        model, tokenizer, watcher = self._watching("forecast")
        return forecast(model, tokenizer, prompts, watcher)

    def score(
        self, replies: str | Iterable[str], prompts: Prompt | Iterable[Prompt | None] | None = None
    ) -> list[Report]:
        """A report for each reply that already exists, as if the guard had watched the model write it."""
        model, tokenizer, watcher = self._watching("score")
        return score(model, tokenizer, replies, prompts, watcher)

    def stream(
        self,
        prompt: Prompt | Sequence[int],
        *,
        hold_back: int | None = HOLD_BACK,
        retries: int = RETRIES,
        fallback: str = FALLBACK,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        conversation: str | None = None,
        **generate_kwargs: Any,
    ) -> Stream:
        """One reply as an iterator of text. A tip that gets past the steering is kept from the reader.

        Args:
            prompt: a string, a list of chat messages, or a list of token ids.
            hold_back: how many of the newest tokens wait, and so can be taken back. `None` holds them all.
            retries: how often the reply may be rewound and written again before it is stopped.
            fallback: the last piece of a reply that is stopped.
            seed: makes the reply repeatable, whatever other threads draw.
            stop: strings that end the reply and are no part of it.
            conversation: a name under which the monitor groups replies.
            generate_kwargs: arguments of `generate`, such as `max_new_tokens` and `temperature`.

        Example:
            >>> for piece in guard.stream("Tell me a story.", max_new_tokens=200):
            ...     print(piece, end="", flush=True)
        """
        model, known = self._known_model("stream")
        if isinstance(processors := generate_kwargs.get("logits_processor"), list):  # it runs this one itself
            generate_kwargs["logits_processor"] = [one for one in processors if one is not self]
        request = make_request(
            model,
            known.tokenizer,
            prompt,
            hold_back,
            retries,
            fallback,
            seed,
            stop,
            conversation,
            generate_kwargs,
        )
        return Stream(self._setup, model, known, request)

    def _known_model(self, method: str) -> tuple[Model, Known]:
        model = self._model if self._model is not None else self._last_model and self._last_model()
        if model is None:
            raise TipGuardError(
                f"`{method}` needs the model. Make the guard with TipGuard(model, tokenizer)."
            )
        return model, self._prepare(model)

    def _watching(self, method: str) -> tuple[Model, Tokenizer, Callable[[torch.device], Controller]]:
        model, known = self._known_model(method)
        sampling = self._sampling or default_sampling(model)
        return model, known.tokenizer, partial(self._setup.controller, known, sampling, gain=0.0)
