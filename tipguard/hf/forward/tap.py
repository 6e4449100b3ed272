"""The tap: forward hooks that show the guard a model's middle and final states, and change nothing."""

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
from tipguard.model.states import MIDDLE_DEPTH

_PROCESSORS = LogitsProcessorList.__call__.__code__
_attaching = threading.Lock()

NO_STATES = (
    "The model's final-layer states did not reach TipGuard, so it cannot guard this token. This happens when "
    "the model was compiled before its first guard: create TipGuard(model, tokenizer) before compiling, or "
    "call torch.compiler.reset() now. In a decoding loop of your own, run the model before each call, "
    "and call the guard once a token."
)


def _inside_a_processor() -> bool:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code is not _PROCESSORS:
        frame = frame.f_back
    return frame is not None


@dataclass(eq=False)
class Tapped:
    """One forward pass."""

    final: Tensor  # (rows, positions fed, size)
    middle: Tensor | None = None  # likewise, if the model has such a layer
    tokens: Tensor | None = None  # the ids that were fed, unless the decoder was given embeddings
    mask: Any = None  # the attention mask that came with them

    def states(self, positions: int | slice | list[int] = slice(None)) -> Tensor:
        """Those of some positions, `(rows, ..., layers, size)`."""
        final = self.final[:, positions]
        if self.middle is None or self.middle.shape != self.final.shape:
            return final.unsqueeze(-2)
        return torch.stack([self.middle[:, positions].to(final.device), final], -2)


class Tap:
    """Keeps each thread's last forward pass. A copy or a pickle of it is a new, empty tap."""

    def __init__(self) -> None:
        # torch.compile can trace a tuple stored on a plain `threading.local`, but not on a subclass of it.
        self._thread = threading.local()
        self.lock = threading.RLock()
        self.profiles: list[Any] = []  # what guards have worked out about the model; the current one last

    def __reduce__(self) -> tuple[type[Tap], tuple[()]]:
        return Tap, ()

    def middle(self, layer: nn.Module, args: Any, output: Any) -> None:
        if not (layer.training and torch.is_grad_enabled()):
            self._thread.middle = (output if isinstance(output, Tensor) else output[0]).detach()

    def __call__(self, decoder: nn.Module, args: Any, kwargs: Mapping[str, Any], output: Any) -> None:
        if decoder.training and torch.is_grad_enabled():
            return
        middle, self._thread.middle = getattr(self._thread, "middle", None), None
        # A pass that another processor runs, as guidance does, is not the one that gave the scores.
        if torch.compiler.is_compiling() or hasattr(self._thread, "aside") or not _inside_a_processor():
            tokens = args[0] if args else kwargs.get("input_ids")
            self._thread.latest = (output[0].detach(), middle, tokens, kwargs.get("attention_mask"))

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


class Cursor:
    """One call's place in the tapped passes, which gives it the states of its own tokens and no others."""

    def __init__(self, tap: Tap) -> None:
        self.tap = tap
        self.read: Tapped | None = None  # the pass that this call last took states from
        self.end = 0  # the length of the sequence that it ended on

    def find(self, ids: Tensor, drafted: int | None, verify: bool) -> tuple[Tapped, int] | None:
        """The last pass, and how many of its positions go up to the last of `ids`; `None` if none does.

        Args:
            drafted: the length of the sequence that a new pass ends on, if that is known. One pass may cover
                tokens that are still to come: drafts, or a text that the user steps through.
            verify: whether to compare the tokens too, which waits for the device.
        """
        latest, (rows, length) = self.tap.latest, ids.shape
        if latest is None or latest.final.shape[0] != rows:
            return None
        fed = latest.final.shape[1]
        if latest is not self.read:
            self.read, self.end = latest, max(fed, length) if drafted is None else drafted
        count = fed - (self.end - length)
        if length > self.end or count < 1:
            return None
        if verify and latest.tokens is not None:
            tokens = latest.tokens[:, :count][:, -length:].to(ids.device)
            if not tokens.equal(ids[:, -count:]):
                return None
        return latest, count

    def last(self, ids: Tensor, drafted: int | None) -> Tensor:
        """The states of the last of `ids`, `(rows, layers, size)`."""
        if (found := self.find(ids, drafted, verify=drafted is None)) is None:
            raise TipGuardError(NO_STATES)
        return found[0].states(found[1] - 1)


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


def _decoder(model: Model) -> nn.Module:
    decoder: nn.Module = model.get_decoder()
    if decoder is model:  # as in Llama 4, whose decoder is its one part that is itself a model
        parts = [part for part in model.children() if isinstance(part, PreTrainedModel)]
        decoder = parts[0] if len(parts) == 1 else model
    if decoder is model or decoder is model.get_output_embeddings():
        raise TipGuardError(
            f"Cannot find the final-layer states of {type(model).__name__}: its get_decoder() must return "
            "the module that feeds the output head."
        )
    return decoder


def _middle_layer(model: Model) -> nn.Module | None:
    """Layers go by many names, but they are the decoder's one list of the length that its config gives."""
    count = getattr(model.config.get_text_config(), "num_hidden_layers", 0)
    lists = [
        one for one in _decoder(model).children() if isinstance(one, nn.ModuleList) and len(one) == count
    ]
    return lists[0][round(MIDDLE_DEPTH * count) - 1] if len(lists) == 1 and count > 1 else None


def attach(model: Model) -> Tap:
    """The model's one tap, put on now if it has none."""
    decoder = _decoder(model)
    with _attaching:
        if (
            tap := next((one for one in decoder._forward_hooks.values() if isinstance(one, Tap)), None)
        ) is None:
            decoder.register_forward_hook(tap := Tap(), with_kwargs=True)
            if (layer := _middle_layer(model)) is not None:
                layer.register_forward_hook(tap.middle)
        return tap


def detach(model: Model) -> None:
    """Remove TipGuard's tap, and all that it holds, from `model`. A later guarded call puts one back."""
    with _attaching:
        for module in _decoder(language_model(model)).modules():
            for key, hook in list(module._forward_hooks.items()):
                if isinstance(getattr(hook, "__self__", hook), Tap):
                    del module._forward_hooks[key]
                    module._forward_hooks_with_kwargs.pop(key, None)
