"""Values that are made of tensors, and so can be moved to a device and stored."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Tensors:
    """Its fields are tensors, further such values, or plain ones, which are neither moved nor stored."""

    def map(self, convert: Callable[[Tensor], Tensor]) -> Self:
        """This value with each of its tensors converted."""
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        nested = {name: part.map(convert) for name, part in parts.items() if isinstance(part, Tensors)}
        own = {name: convert(part) for name, part in parts.items() if isinstance(part, Tensor)}
        return replace(self, **nested, **own)

    def to(self, device: torch.device) -> Self:
        return self.map(lambda tensor: tensor.to(device))
