"""The tap: a forward hook that shows the guard a model's final-layer states, and changes nothing."""

import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, LogitsProcessorList, PreTrainedModel

from tipguard.errors import TipGuardError
from tipguard.hf.loading import Model

_PROCESSORS = LogitsProcessorList.__call__.__code__
_attaching = threading.Lock()


def _inside_a_processor() -> bool:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code is not _PROCESSORS:
        frame = frame.f_back
    return frame is not None


@dataclass(eq=False)
class Tapped:
    """One forward pass."""

    states: Tensor  # (rows, positions fed, size)
    tokens: Tensor | None = None  # the ids that were fed, unless the decoder was given embeddings
    mask: Any = None  # the attention mask that came with them


class Tap:
    """Keeps each thread's last forward pass. A copy or a pickle of it is a new, empty tap."""

    def __init__(self) -> None:
        # torch.compile can trace a tuple stored on a plain `threading.local`, but not on a subclass of it.
        self._thread = threading.local()
        self.lock = threading.RLock()
        self.known: Any = None  # what guards have worked out about the model

    def __reduce__(self) -> tuple[type["Tap"], tuple[()]]:
        return Tap, ()

    def __call__(self, decoder: nn.Module, args: Any, kwargs: Mapping[str, Any], output: Any) -> None:
        if decoder.training and torch.is_grad_enabled():
            return
        # A pass that another processor runs, as guidance does, is not the one that gave the scores.
        if torch.compiler.is_compiling() or hasattr(self._thread, "aside") or not _inside_a_processor():
            tokens = args[0] if args else kwargs.get("input_ids")
            self._thread.latest = (output[0].detach(), tokens, kwargs.get("attention_mask"))

    @property
    def latest(self) -> Tapped | None:
        """This thread's last pass: the same object until the model runs again."""
        latest = getattr(self._thread, "latest", None)
        if isinstance(latest, tuple):
            latest = self._thread.latest = Tapped(*latest)
        return latest

    @latest.setter
    def latest(self, tapped: Tapped | None) -> None:
        self._thread.latest = tapped

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Tap the guard's own pass, even inside a processor, and then put the user's back."""
        self._thread.aside, self.latest = self.latest, None
        try:
            yield
        finally:
            self.latest = self._thread.aside
            del self._thread.aside


def language_model(model: object) -> Model:
    """The causal language model itself, from inside any PEFT, compile or parallel wrapper."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel) and isinstance(module, GenerationMixin):
            if module.config.is_encoder_decoder:
                raise TipGuardError(
                    f"{type(module).__name__} is an encoder-decoder model, whose decoder never holds the "
                    "prompt. TipGuard needs a causal (decoder-only) language model."
                )
            return module
    raise TipGuardError(
        f"`model` must be a causal language model, not a {type(model).__name__}. "
        "Load one with AutoModelForCausalLM.from_pretrained(name)."
    )


def _taps(decoder: nn.Module) -> dict[int, Tap]:
    return {key: hook for key, hook in decoder._forward_hooks.items() if isinstance(hook, Tap)}


def _decoder(model: Model) -> nn.Module:
    decoder: nn.Module = model.get_decoder()
    if decoder is model or decoder is model.get_output_embeddings():
        raise TipGuardError(
            f"Cannot find the final-layer states of {type(model).__name__}: its get_decoder() must return "
            "the module that feeds the output head."
        )
    return decoder


def attach(model: Model) -> Tap:
    """The model's one tap, put on now if it has none."""
    decoder = _decoder(model)
    with _attaching:
        if not _taps(decoder):
            decoder.register_forward_hook(Tap(), with_kwargs=True)
        return next(iter(_taps(decoder).values()))


def detach(model: Model) -> None:
    """Remove TipGuard's tap, and all that it holds, from `model`. A later guarded call puts one back."""
    decoder = _decoder(language_model(model))
    with _attaching:
        for key in _taps(decoder):
            del decoder._forward_hooks[key], decoder._forward_hooks_with_kwargs[key]
