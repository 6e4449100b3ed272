"""The model under test. It loads only when some result is not in the cache."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import GenerationConfig

from tipguard.hf.loading import Model, Tokenizer, load_model, load_tokenizer
from tipguard_eval.harness.cache import digest


class _Float32Head(torch.nn.Linear):
    """An output head that stays in float32. GPT-2's logits lie near -100, where bfloat16 makes ties."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input.float())


def _lower_precision(model: Model, dtype: torch.dtype) -> None:
    tied = model.get_output_embeddings()
    head = _Float32Head(tied.in_features, tied.out_features, bias=tied.bias is not None, device="meta")
    head.load_state_dict({name: part.clone() for name, part in tied.state_dict().items()}, assign=True)
    # Parameters only: `model.to` would also round the rotary frequencies, which are buffers.
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    model.set_output_embeddings(head)


def _revision(name: str) -> Any:
    """What changes when the weights do: a folder's files, or the commit of a model from the hub."""
    if Path(name).is_dir():
        return sorted((path.name, path.stat().st_mtime_ns) for path in Path(name).iterdir())
    config = try_to_load_from_cache(name, "config.json")
    return Path(config).parent.name if isinstance(config, str) else None


class Subject:
    """A causal model with its body in `dtype` and its head in float32; with None, as users load it."""

    def __init__(self, name: str, dtype: str | None) -> None:
        self.name, self.dtype = name, dtype
        self.tokenizer: Tokenizer = load_tokenizer(name)
        self.key = digest(name, _revision(name), dtype, torch.cuda.is_available())
        self._parts: dict[str, Any] = {}

    @cached_property
    def model(self) -> Model:
        model, _ = load_model(self.name, torch.float32 if self.dtype else None)
        if self.dtype not in (None, "float32"):
            _lower_precision(model, getattr(torch, str(self.dtype)))
        # A model's own suggested penalties and truncation would act on every method, the baseline too.
        ends = model.generation_config.eos_token_id
        pad = self.tokenizer.pad_token_id or self.tokenizer.eos_token_id
        model.generation_config = GenerationConfig(eos_token_id=ends, pad_token_id=pad)
        return model

    def shared[Part](self, name: str, build: Callable[[], Part]) -> Part:
        """Something costly that belongs to this model, such as a guard, built once."""
        if name not in self._parts:
            self._parts[name] = build()
        part: Part = self._parts[name]
        return part

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))


def positions(mask: torch.Tensor) -> torch.Tensor:
    """The position ids of left-padded rows."""
    return (mask.cumsum(-1) - 1).clamp(min=0)
