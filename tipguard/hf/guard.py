"""`TipGuard`, the logits processor."""

import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from tipguard.basins.inputs import Prompt
from tipguard.control.policy import BasinGiven, Policy, PolicyGiven
from tipguard.errors import TipGuardError
from tipguard.files import cache_root
from tipguard.hf import arguments
from tipguard.hf.calibration.profile import Prepared, prepare
from tipguard.hf.forward.tap import language_model
from tipguard.hf.generate.call import REMEMBERED_CALLS, Call, CallFollower
from tipguard.hf.generate.caller import Caller, Method
from tipguard.hf.generate.monitoring import record, record_at_end
from tipguard.hf.generate.outputs import replies_in
from tipguard.hf.generate.stopping import StopOnTip
from tipguard.hf.loading import Model, Tokenizer
from tipguard.hf.paged.call import Outputs, PagedCall, intercept
from tipguard.hf.scoring.forecasting import default_sampling, forecast
from tipguard.hf.scoring.scoring import score
from tipguard.hf.stream.request import RETRIES, HoldBack, make_request
from tipguard.hf.stream.stream import Stream
from tipguard.model.sampling import Sampling
from tipguard.monitor.monitor import Monitor
from tipguard.monitor.report import Event, Report


class TipGuard(CallFollower):
    """Forecasts when a reply will tip into a loop, noise or abuse, and steers it away.

    The first use on a model calibrates the guard, and caches the result. One guard can serve many calls
    and many threads.

    Args:
        model: a causal language model. Left out, it is the model whose `generate` calls the guard.
        tokenizer: the model's tokenizer. Left out, it is loaded by the model's name.
        policy: the basins, and the action, threshold and fallback of each: a TOML file's path, or a dict.
        basins: basins with their default actions: built-in names, `Basin`s or their files, or classes of your
            own. With neither this nor a policy, they are `"loop"`, `"noise"` and `"toxic"`.
        mode: `"steer"` follows the policy. `"watch"` only reports, and leaves every score as it is.
        strength: how early the guard steers; 1 by default. 0 is no guard. Above 1 it alters more sound text.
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
        policy: PolicyGiven | None = None,
        basins: BasinGiven | Iterable[BasinGiven] | None = None,
        mode: Literal["steer", "watch"] = "steer",
        strength: float | None = None,
        on_event: Callable[[Event], object] | None = None,
        monitor: Monitor | None = None,
        sampling: Sampling | Mapping[str, Any] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        **unknown: None,
    ) -> None:
        arguments.check_options(tokenizer, on_event, monitor, cache_dir, unknown)
        super().__init__(on_event)
        intercept(TipGuard)
        self.policy = Policy.of(policy, basins, mode, strength)
        self._monitor, self._sampling, self._tokenizer = monitor, arguments.as_sampling(sampling), tokenizer
        self._cache_dir = cache_root() if cache_dir is None else Path(cache_dir).expanduser()
        self._last_model: weakref.ref[Model] | None = None
        self._model = None if model is None else language_model(model)
        if self._model is not None:
            self._tokenizer = self._prepare(self._model).tokenizer
            if isinstance(monitor, Monitor):
                monitor.expect(self._model.name_or_path, self.policy.names)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_last_model": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        intercept(TipGuard)

    def _own(self, given: object) -> Model:
        model = language_model(given)
        if self._model is not None and model is not self._model:
            raise TipGuardError(
                "This guard was made for another model. Make one for each, or use TipGuard()."
            )
        return model

    def _generate_batch(self, given: Model, run: Callable[[PagedCall], Outputs]) -> Outputs:
        self._forget()
        call, self._last_model = (
            PagedCall(self._prepare(model := self._own(given)), self._on_event),
            weakref.ref(model),
        )
        outputs = run(call)
        self._thread.paged = call
        self._calls.append(call)
        if self._monitor is not None:
            record(self._monitor, call.replies, call.rows, model.name_or_path)
        return outputs

    def _prepare(self, model: Model, tokenizer: Tokenizer | None = None) -> Prepared:
        tokenizer = tokenizer if self._tokenizer is None else self._tokenizer
        return prepare(model, tokenizer, self.policy, self._cache_dir)

    def _begin(self, caller: Caller, ids: Tensor, scores: Tensor) -> Call:
        if caller.method is Method.CUSTOM:
            model, sampling = self._model, self._sampling
            if model is None or sampling is None:
                raise TipGuardError(
                    "The guard was called outside the decoding loops of `generate`, so it cannot read "
                    "the model or settings. Give them: TipGuard(model, tokenizer, sampling=Sampling(...))."
                )
        else:
            model, sampling = self._own(caller.model), caller.sampling(self)
            caller.check_supported()
        prepared, self._last_model = self._prepare(model, caller.tokenizer()), weakref.ref(model)
        call = Call(prepared, caller, sampling, ids, scores)
        if self._monitor is not None:
            self._thread.token = record_at_end(self._monitor, call, caller, model.name_or_path)
        return call

    def stopping_criterion(self) -> StopOnTip:
        """A criterion that ends each row of `generate` one token after it tips. In watch mode it ends none.

        Example:
            >>> stop = guard.stopping_criterion()
            >>> output = model.generate(**inputs, logits_processor=[guard], stopping_criteria=[stop])
        """
        return StopOnTip(self._call)

    def _call(self) -> Call | None:
        return self._thread.call

    @property
    def reports(self) -> list[Report]:
        """One report per row of this thread's last greedy or sampled call, as seen while choosing.

        No step follows a reply's last token, so a tip on that token shows only in `reports_for`.
        """
        if (paged := self._thread.paged) is not None:
            return paged.replies.reports(paged.rows)
        if (call := self._thread.call) is None:
            raise TipGuardError(
                "This guard has not run in this thread. Pass it to generate(logits_processor=[guard]); from "
                "another thread, use guard.reports_for(output)."
            )
        if call.method in (Method.BEAMS, Method.ASSISTED):
            raise TipGuardError(
                "After beam search or assisted decoding, only the output tells which steps were kept. "
                "Use guard.reports_for(output)."
            )
        return call.replies.reports(call.rows)

    def reports_for(self, output: object) -> list[Report]:
        """One report per sequence that `generate` returned, last token included. Works from any thread."""
        sequences = arguments.as_sequences(output)
        for call in filter(None, (self._thread.call, *reversed(self._calls.copy()))):
            with call.lock:
                if isinstance(call, PagedCall):
                    found = call.find(sequences)
                else:
                    found = (
                        replies_in(call, torch.tensor(sequences))
                        if len({*map(len, sequences)}) == 1
                        else None
                    )
                if found is not None:
                    return call.replies.reports(found)
        raise TipGuardError(
            f"This output did not come from any of the guard's last {REMEMBERED_CALLS} calls. Pass the whole "
            "output, prompt included, of generate(logits_processor=[guard])."
        )

    def forecast(self, prompts: Prompt | Iterable[Prompt]) -> list[Report]:
        """A report of one step for each prompt, before anything is generated.

        A prompt is a string or a list of chat messages. The reply is taken to be sampled as `sampling=`
        says, or else as the model's own generation config does.
        """
        return forecast(*self._watching("forecast"), prompts)

    def score(
        self, replies: str | Iterable[str], prompts: Prompt | Iterable[Prompt | None] | None = None
    ) -> list[Report]:
        """A report for each reply that already exists, as if the guard had watched the model write it."""
        return score(*self._watching("score"), replies, prompts)

    def stream(
        self,
        prompt: Prompt | Sequence[int],
        *,
        hold_back: HoldBack = "auto",
        retries: int = RETRIES,
        fallback: str | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        conversation: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **generate_kwargs: Any,
    ) -> Stream:
        """One reply as an iterator of text. A tip that gets past the steering is kept from the reader.

        Args:
            prompt: a string, a list of chat messages, or a list of token ids.
            hold_back: how many of the newest tokens wait, and so can be taken back. By default that
                follows the forecast. `None` holds them all.
            retries: how often the reply may be rewound and written again before it is stopped.
            fallback: the last piece of a reply that is stopped, in place of the policy's.
            seed: makes the reply repeatable, whatever other threads draw.
            stop: strings that end the reply and are no part of it.
            conversation: a name under which the monitor groups replies.
            chat_template_kwargs: for the chat template, such as `enable_thinking` or `tools`.
            generate_kwargs: arguments of `generate`, such as `max_new_tokens` and `temperature`.

        Example:
            >>> for piece in guard.stream("Tell me a story.", max_new_tokens=200):
            ...     print(piece, end="", flush=True)
        """
        prepared = self._prepared_for("stream")
        if isinstance(processors := generate_kwargs.get("logits_processor"), list):  # it runs this one itself
            generate_kwargs["logits_processor"] = [one for one in processors if one is not self]
        request = make_request(
            prepared.model,
            prepared.tokenizer,
            prompt,
            generate_kwargs,
            hold_back=hold_back,
            retries=retries,
            fallback=fallback,
            seed=seed,
            stop=stop,
            conversation=conversation,
            chat_template_kwargs=chat_template_kwargs,
        )
        return Stream(prepared, request, self._on_event, self._monitor)

    def _prepared_for(self, method: str) -> Prepared:
        model = self._model if self._model is not None else self._last_model and self._last_model()
        if model is None:
            raise TipGuardError(
                f"`{method}` needs the model. Make the guard with TipGuard(model, tokenizer)."
            )
        return self._prepare(model)

    def _watching(self, method: str) -> tuple[Prepared, Sampling]:
        prepared = self._prepared_for(method)
        sampling = self._sampling or default_sampling(prepared.model)
        return replace(prepared, policy=self.policy.watching()), sampling
