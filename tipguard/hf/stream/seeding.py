"""Giving one `generate` call a random generator of its own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class OwnDraws(TorchFunctionMode):
    """While it is entered, this thread's `torch.multinomial` draws as it would after `manual_seed(seed)`.

    `generate` takes no generator, and the global one is shared with every other thread. A mode slows each
    torch call, so enter it only around the draw.
    """

    def __init__(self, seed: int, device: torch.device) -> None:
        super().__init__()
        self._generator = torch.Generator(device).manual_seed(seed)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        own = {"generator": self._generator} if func is torch.multinomial else {}
        return func(*args, **{**own, **(kwargs or {})})
