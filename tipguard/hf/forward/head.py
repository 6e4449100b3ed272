"""A model's own logits for states that it has already computed.

Models scale, cap or transform around their output layer, in their own `forward`. So that code is run, on a
shallow copy of the model whose decoder only hands the states back. The model itself is not touched.
"""

from collections import OrderedDict
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from tipguard.hf.forward.running import input_device, without_dropout
from tipguard.hf.loading import Model


@dataclass
class _Decoded(BaseModelOutput):
    """A decoder's output that has none of the caches and extras that a model may pass on."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


def _copy_down_to(module: nn.Module, path: list[str]) -> nn.Module:
    twin = copy(module)
    vars(twin).pop("forward", None)  # accelerate and torch.compile bind one to the original
    twin._forward_hooks, twin._forward_pre_hooks = OrderedDict(), OrderedDict()
    if path:
        twin._modules = {**module._modules, path[0]: _copy_down_to(getattr(module, path[0]), path[1:])}
    return twin


class OutputHead:
    """All that `model` does after its decoder. Use it from one thread."""

    def __init__(self, model: Model) -> None:
        decoder = model.get_decoder()
        path = next(name for name, module in model.named_modules() if module is decoder)
        self._model: Any = _copy_down_to(model, path.split("."))
        self._decoder = self._model.get_submodule(path)
        self._device = input_device(model)

    def __call__(self, states: Tensor) -> Tensor:
        """The scores, `(count, vocabulary)`, of the token after each of `states`, `(count, size)`."""
        decoded: Any = states[None]
        self._decoder.forward = lambda *_, **__: _Decoded(last_hidden_state=decoded)
        unread = torch.zeros(1, len(states), dtype=torch.long, device=self._device)
        with torch.no_grad(), without_dropout(self._model):
            logits: Tensor = self._model.forward(input_ids=unread, use_cache=False, return_dict=True).logits
        return logits[0].to(states.device)
