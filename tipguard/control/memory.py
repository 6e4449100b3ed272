"""Keeping the guard's allocations out of the way of the model's.

On a CPU, the C allocator hands a freed vocabulary-sized block back to the system, and pays for it again page
by page at the next step. A small array that outlives its step can also split such a block for good, so that
the process grows by one block a token. So large arrays are recycled, and small ones are kept on tapes.
"""

import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tipguard.basins.arrays import Array

SMALLEST_BLOCK = 2**18  # values; the allocator reuses a smaller block well enough, and sooner
SPARE_BLOCKS = 4  # freed blocks that are kept: as many as a step that steers has in use at once

_spare: deque[np.ndarray] = deque(maxlen=SPARE_BLOCKS)


def blank_like(scores: Tensor) -> Tensor:
    """An uninitialised float32 tensor. Its memory is used again only when nothing refers to it any more."""
    if not scores.is_cpu or scores.numel() < SMALLEST_BLOCK:
        return scores.new_empty(scores.shape, dtype=torch.float32)
    block = None
    with suppress(IndexError):
        block = _spare.pop()
    if block is None or not scores.numel() <= len(block) <= 2 * scores.numel():
        block = np.empty(scores.numel(), np.float32)
    lent = block[: scores.numel()].reshape(scores.shape)
    weakref.finalize(lent, _spare.append, block)
    return torch.from_numpy(lent)


class Tape(Sequence[Array]):
    """One array for each step, all of one shape, in a block that doubles when it is full."""

    def __init__(self) -> None:
        self._block: Array = ()
        self._length = 0

    def write(self, step: int, array: Array) -> None:
        """Keep a copy of `array` at `step`, which is at most the length, and drop any later steps."""
        if step == len(self._block):
            self._block = self._block[[*range(step)] * 2] if step else array[None][[0]]
        self._block[step], self._length = array, step + 1

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, steps: Any) -> Array:
        return self._block[: self._length][steps]
