"""Reading many tokens with a bfloat16 model, on a CPU that has no instructions for that type."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

FEWEST_TOKENS = 32  # in a pass; fewer do not pay for converting the weights
_INSTRUCTIONS = ("avx512_bf16", "amx_bf16", "bf16")  # on x86, and on Arm


class _InFloat32(TorchFunctionMode):
    """Converts one layer's weights at a time. A bfloat16 product is summed in float32 anyway."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        plain = func is linear and not kwargs and all(kind is Tensor for kind in types)
        if plain and args[0].dtype == torch.bfloat16 and args[0].is_cpu:
            return func(*(one if one is None else one.float() for one in args)).bfloat16()
        return func(*args, **(kwargs or {}))


def quick_products(dtype: torch.dtype, tokens: Tensor) -> AbstractContextManager[object]:
    """For a pass over `tokens` of a model whose weights have this `dtype`."""
    slow = dtype == torch.bfloat16 and tokens.is_cpu and tokens.numel() >= FEWEST_TOKENS
    native = any(map(torch.cpu.get_capabilities().get, _INSTRUCTIONS))
    return _InFloat32() if slow and not native else nullcontext()
