"""The final-layer states of the tokens that llama.cpp holds in its cache."""

import ctypes

import torch
from torch import Tensor

from tipguard.errors import TipGuardError

KEPT = 1024  # positions; a call that goes further back than this has the end of its prompt read again


class States:
    """A ring of the latest states, by position, for this call and for those that reuse its prefix.

    It is touched at every token, when the model has emptied the processor's caches and each array operation
    is slow. So it copies bytes, and hands out views that were made ahead.
    """

    def __init__(self, size: int) -> None:
        self._rows: list[Tensor] = list(torch.zeros(KEPT, 1, 1, size, dtype=torch.float32, device="cpu"))
        self._addresses, self._bytes = [row.data_ptr() for row in self._rows], 4 * size
        self._positions = [-1] * KEPT
        self._end = 0

    def forget_from(self, position: int) -> None:
        if position < self._end:
            self._positions = [kept if kept < position else -1 for kept in self._positions]
        self._end = position

    def keep(self, address: int, positions: range) -> None:
        """Copy the states of these positions, which lie one after another in float32 from `address`."""
        for row, position in enumerate(positions):
            ctypes.memmove(self._addresses[position % KEPT], address + row * self._bytes, self._bytes)
            self._positions[position % KEPT] = position
        self._end = positions.stop

    def first_missing(self, positions: range) -> int | None:
        return next((one for one in positions if self._positions[one % KEPT] != one), None)

    def at(self, position: int) -> Tensor:
        """A view, `(1, 1, size)`: one position of one layer. It is valid until the ring comes round."""
        if self._positions[position % KEPT] != position:
            raise TipGuardError("llama.cpp did not give the guard the state of a token that it needs.")
        return self._rows[position % KEPT]

    def over(self, positions: range) -> Tensor:
        return torch.cat([self.at(position) for position in positions])
