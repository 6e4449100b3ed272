"""The step records of replies that begin and end at different times, in one table."""

from collections.abc import Sequence

import numpy as np
import torch

from tipguard.basins.arrays import Array
from tipguard.control.reporting import Trace
from tipguard.control.step import Record


class Ledger:
    """Gives each row of a record a place, until that is freed. It allocates only when it doubles."""

    def __init__(self) -> None:
        self._tables: list[Array] = []
        self._free: list[int] = []

    def write(self, record: Record) -> list[int]:
        """Keep a copy of `record`, and return the place of each of its rows."""
        count = len(record.context)
        if not self._tables:
            self._tables, self._free = [part[[*range(count)]] for part in record], [*range(count)]
        while len(self._free) < count:
            size = len(self._tables[0])
            self._tables = [table[np.arange(2 * size) % size] for table in self._tables]
            self._free += range(size, 2 * size)
        places = self._free[-count:]
        del self._free[-count:]
        for table, part in zip(self._tables, record, strict=True):
            table[places] = part
        return places

    def free(self, places: Sequence[int]) -> None:
        self._free += places

    def trace(self, replies: Sequence[list[int]]) -> Trace:
        """The records at each reply's places. A short reply's last record is repeated."""
        steps = max(map(len, replies))
        index = torch.tensor([places + places[-1:] * (steps - len(places)) for places in replies])
        return Trace.of_steps(table[index.T.numpy()] for table in self._tables)
