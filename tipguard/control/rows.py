"""All that the guard remembers of a batch of replies, and moving its rows about."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    """It is never changed in place, and its size does not depend on the replies' length."""

    context: Tensor
    states: tuple[Any, ...]  # one for each basin


type Place = tuple[Rows, int]  # one row


def select(rows: Rows, wanted: list[int]) -> Rows:
    """The `wanted` rows, in that order."""
    if wanted == list(range(len(rows.context))):
        return rows
    index = torch.tensor(wanted, device=rows.context.device)

    def pick(part: Any) -> Any:
        return part[index] if isinstance(part, Tensor) else [part[row] for row in wanted]

    return Rows(rows.context[index], tuple(state._make(map(pick, state)) for state in rows.states))


def _join(parts: Sequence[Any]) -> Any:
    if not isinstance(parts[0], Tensor):
        return [value for part in parts for value in part]
    if len({part.shape[1:] for part in parts}) == 1:
        return torch.cat(list(parts))
    return torch.nn.utils.rnn.pad_sequence([row for part in parts for row in part], batch_first=True)


def gather(places: Sequence[Place]) -> Rows:
    """One batch, from rows of any number of others."""
    sources: dict[int, list[int]] = defaultdict(list)
    for index, (rows, _) in enumerate(places):
        sources[id(rows)].append(index)
    parts = [select(places[own[0]][0], [places[index][1] for index in own]) for own in sources.values()]
    if len(parts) == 1:
        return parts[0]
    by_basin = zip(*(part.states for part in parts), strict=True)
    states = tuple(basin[0]._make(map(_join, zip(*basin, strict=True))) for basin in by_basin)
    order = [index for own in sources.values() for index in own]
    return select(
        Rows(_join([part.context for part in parts]), states),
        sorted(range(len(order)), key=order.__getitem__),
    )
