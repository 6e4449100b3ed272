"""Reading the `generate` call that is running the guard.

transformers tells a logits processor neither the model, nor the sampling settings, nor that a new call has
begun. They are read from the call stack, and this is the only module that knows those private names.
No frame is ever kept.
"""

import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from itertools import takewhile
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor
from transformers import (
    GenerationMixin,
    MinPLogitsWarper,
    PreTrainedTokenizerBase,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
    UnbatchedClassifierFreeGuidanceLogitsProcessor,
)

from tipguard.errors import TipGuardError
from tipguard.hf.loading import Model, Tokenizer
from tipguard.model.sampling import Sampling

_MEDIA = ("pixel_values", "image", "video", "audio", "input_features", "mm_encoder_outputs")
WARPERS: dict[type, str] = {
    TemperatureLogitsWarper: "temperature",
    TopKLogitsWarper: "top_k",
    TopPLogitsWarper: "top_p",
    MinPLogitsWarper: "min_p",
}


def sampling_of(processors: Iterable[object]) -> Sampling:
    """The settings of the warpers among `processors`."""
    settings: dict[str, Any] = {"temperature": 1.0}
    for processor in processors:
        for name in (name for kind, name in WARPERS.items() if isinstance(processor, kind)):
            settings[name] = getattr(processor, name) * (settings[name] if name == "temperature" else 1)
    return Sampling(**settings)


class Method(Enum):
    """A decoding loop, by the name of its function in transformers."""

    PLAIN = "_sample"
    BEAMS = "_beam_search"
    ASSISTED = "_assisted_decoding"
    DRAFT = "get_candidates"  # proposes tokens for ASSISTED, which then calls the guard on each of them
    CUSTOM = "a loop of the user's own"


_METHODS = {method.value: method for method in Method}


def _as_list(tokens: Tensor | None) -> list[int]:
    return [] if tokens is None else tokens.flatten().tolist()


class Layout(NamedTuple):
    """How a call's rows are grouped and how they end."""

    beams: int = 1
    ends: Sequence[int] = ()  # the end-of-sequence tokens
    filler: Sequence[int] = ()  # the tokens that may pad a finished row


class _Output:
    """A stopping criterion that stops nothing, and keeps the sequences that it was last shown."""

    def __init__(self) -> None:
        self._last: Any = None

    def __call__(self, input_ids: Tensor, scores: object, **_: object) -> bool:
        self._last = input_ids
        return False

    def sequences(self) -> Tensor | None:
        last: Tensor | None = self._last
        return last


class _BestBeams(_Output):
    """Beam search shows its criteria only candidates, so this one repeats the search's last choice."""

    def __init__(self, model: Model, returned: int) -> None:
        super().__init__()
        self._choose, self._returned = model._update_finished_beams, returned
        self._names = list(inspect.signature(self._choose).parameters)

    def __call__(self, input_ids: Tensor, scores: object, **_: object) -> bool:
        loop, ended = find_caller().loop, sys._getframe(1).f_locals["is_done"]  # by the criteria before this
        self._last = {name: loop.get(name) for name in self._names}
        self._last["next_token_hits_stopping_criteria"] = ended.view(loop["batch_size"], -1)
        return False

    def sequences(self) -> Tensor | None:
        if self._last is None:
            return None
        beams: Tensor = self._choose(**self._last)[0]
        return beams[:, : self._returned, : self._last["cur_len"] + 1].flatten(0, 1)


class Caller(NamedTuple):
    """The decoding loop as it stands at this step."""

    method: Method
    loop: Mapping[str, Any]  # its local variables
    frame: FrameType | None

    def identity(self) -> weakref.ref[Any] | None:
        """A reference to an object made anew for each call. While one is held, Python hands it out again."""
        return weakref.ref(self.loop["logits_processor"]) if self.loop else None

    @property
    def model(self) -> Model:
        return self.loop["self"]

    @property
    def live(self) -> Tensor | None:
        """Which rows have not yet finished, where rows can finish one by one."""
        return self.loop["unfinished_sequences"] if self.method is Method.PLAIN else None

    def drafted(self, ids: Tensor) -> Tensor | None:
        """The sequence that the last forward pass ended on, if that is known: `ids`, and any drafts."""
        if self.method is Method.CUSTOM:
            return None
        return self.loop["candidate_input_ids"] if self.method is Method.ASSISTED else ids

    def layout(self) -> Layout:
        if self.method is Method.CUSTOM:
            return Layout()
        config = self.loop["generation_config"]
        ends = _as_list(config._eos_token_tensor)
        return Layout(config.num_beams or 1, ends, _as_list(config._pad_token_tensor) + ends)

    def follow_output(self) -> Callable[[], Tensor | None]:
        """A function that, once the call is over, gives the sequences that it returned."""
        returned = self.loop["generation_config"].num_return_sequences
        output = _BestBeams(self.model, returned) if self.method is Method.BEAMS else _Output()
        self.loop["stopping_criteria"].append(output)  # the call's own list, not the user's
        return output.sequences

    def _arguments(self) -> Mapping[str, Any]:
        """The model's arguments as `generate` prepared them, before the loop began to extend them."""
        frame = self.frame
        while frame is not None and frame.f_code.co_name != "generate":
            frame = frame.f_back
        arguments: Mapping[str, Any] = (frame.f_locals if frame else {}).get("model_kwargs", {})
        return arguments

    def prompt_mask(self) -> Tensor | None:
        mask: Tensor | None = self._arguments().get("attention_mask")
        return mask

    def continues_unseen_text(self, ids: Tensor) -> bool:
        """Whether the call was given a cache and only the tokens that come after it."""
        mask = self.prompt_mask()
        length = (
            getattr(self.loop.get("generation_config"), "_mask_length", 0) if mask is None else mask.shape[1]
        )
        return length > ids.shape[1]

    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer that `generate` or a pipeline was given, if any."""
        frame = self.frame
        while frame is not None and frame.f_globals.get("__name__", "").startswith(
            ("transformers.", "torch.", "peft.")
        ):
            names = frame.f_locals
            given = names.get("generation_mode_kwargs", {}).get("tokenizer")
            for candidate in (given, getattr(names.get("self"), "__dict__", {}).get("tokenizer")):
                if isinstance(candidate, PreTrainedTokenizerBase):
                    return candidate
            frame = frame.f_back
        return None

    def sampling(self, guard: object) -> Sampling:
        """The settings of the warpers that run after `guard`, whether `generate` or the user added them."""
        if not self.loop["generation_config"].do_sample:
            # Beam search weighs many tokens by their probability, as sampling at temperature 1 does.
            return Sampling(do_sample=self.method is Method.BEAMS)
        processors = self.loop["logits_processor"]
        return sampling_of(takewhile(lambda one: one is not guard, reversed(processors)))

    def check_supported(self) -> None:
        """Raise for a way of generating in which the guard would not see what the model sees."""
        given = [
            name
            for name, value in self._arguments().items()
            if value is not None and not (isinstance(value, Mapping) and not value)
        ]
        if "inputs_embeds" in given:
            raise TipGuardError(
                "TipGuard reads the prompt's tokens, so it cannot guard `inputs_embeds`. "
                "Pass `input_ids` alone."
            )
        if media := [name for name in given if name.startswith(_MEDIA)]:
            raise TipGuardError(
                f"TipGuard is calibrated on text, so it cannot guard a call with `{media[0]}`. "
                "Pass text alone."
            )
        guided = any(
            isinstance(one, UnbatchedClassifierFreeGuidanceLogitsProcessor)
            for one in self.loop["logits_processor"]
        )
        compiled = hasattr(self.model.forward, "_torchdynamo_orig_callable") or self.model._compiled_call_impl
        if guided and compiled:
            raise TipGuardError(
                "With `guidance_scale` on a compiled model, TipGuard cannot tell the guiding pass from the "
                "real one. Use the model uncompiled, or drop `guidance_scale`."
            )


def find_caller() -> Caller:
    """The innermost decoding loop on this thread's stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        method = _METHODS.get(frame.f_code.co_name)
        if method is Method.DRAFT and frame.f_globals["__name__"].startswith("transformers."):
            return Caller(method, {}, None)
        if method is not None and isinstance((loop := frame.f_locals).get("self"), GenerationMixin):
            if getattr(loop["generation_config"], "is_assistant", False):
                return Caller(Method.DRAFT, {}, None)
            return Caller(method, loop, frame)
        frame = frame.f_back
    return Caller(Method.CUSTOM, {}, None)
