"""The few array operations that the per-token code is written in, for torch and for numpy.

A step is about a hundred operations on small arrays, run when the model has just emptied the processor's
caches. There, numpy's cost per operation is a third of torch's. So on a CPU the same code runs on numpy
views of the tensors, and on any other device on the tensors themselves.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import special

Array = Any  # a tensor, or a numpy array; operators, indexing, `take` and `any` mean the same for both


class Operations(NamedTuple):
    """Those that reduce, join or index do so along the last axis."""

    view: Callable[[torch.Tensor], Array]
    exp: Callable[[Array], Array]
    log1p: Callable[[Array], Array]
    logit: Callable[[Array], Array]
    sigmoid: Callable[[Array], Array]
    at_least: Callable[[Array, Array | float], Array]
    at_most: Callable[[Array, Array | float], Array]
    where: Callable[[Array, Array | float, Array], Array]
    largest: Callable[[Array], Array]
    total: Callable[[Array], Array]
    join: Callable[[Sequence[Array]], Array]
    stack: Callable[[Sequence[Array]], Array]  # along a new first axis
    pick: Callable[[Array, Array], Array]  # from each row of a table, the columns in that row of an index
    top: Callable[[Array, int], Array]  # the columns of each row's largest values, in any order
    search: Callable[[Array, Array], Array]  # where each value belongs in a sorted array
    lower: Callable[[Array, Array, Array], object]  # those columns, in place, each by its largest amount
    may_be_true: Callable[[Array], bool]  # false only if none is true, and it costs no wait to know


def _pick(table: Array, index: Array) -> Array:
    return table.take(index if len(table) == 1 else index + np.arange(0, table.size, table.shape[1])[:, None])


def _lower_few(table: Array, index: Array, amount: Array) -> None:
    """Most amounts are 0, and each column that is touched is a cache miss."""
    wanted = np.flatnonzero(amount > 0)
    flat, places = table.reshape(-1), index.take(wanted) + wanted // index.shape[1] * table.shape[1]
    np.minimum.at(flat, places, flat[places] - amount.take(wanted).astype(table.dtype))


TORCH = Operations(
    view=torch.Tensor.detach,
    exp=torch.exp,
    log1p=torch.log1p,
    logit=torch.logit,
    sigmoid=torch.sigmoid,
    at_least=torch.clamp_min,
    at_most=torch.clamp_max,
    where=torch.where,
    largest=partial(torch.amax, dim=-1),
    total=partial(torch.sum, dim=-1),
    join=lambda parts: torch.cat(list(parts), -1),
    stack=lambda parts: torch.stack(list(parts)),
    pick=lambda table, index: table.gather(1, index),
    top=lambda values, count: values.topk(count, sorted=False).indices,
    search=torch.searchsorted,
    lower=lambda table, index, amount: table.scatter_reduce_(
        1, index, table.gather(1, index) - amount, "amin"
    ),
    may_be_true=lambda flags: True,
)
NUMPY = Operations(
    view=lambda tensor: tensor.numpy(force=True),
    exp=np.exp,
    log1p=np.log1p,
    logit=special.logit,
    sigmoid=special.expit,
    at_least=np.maximum,
    at_most=np.minimum,
    where=np.where,
    largest=partial(np.maximum.reduce, axis=-1),
    total=partial(np.add.reduce, axis=-1),
    join=partial(np.concatenate, axis=-1),
    stack=np.array,
    pick=_pick,
    top=lambda values, count: (-values).argpartition(count)[:, :count],
    search=np.ndarray.searchsorted,
    lower=_lower_few,
    may_be_true=lambda flags: bool(np.count_nonzero(flags)),
)


def operations_on(device: torch.device) -> Operations:
    return NUMPY if device.type == "cpu" else TORCH


def operations_for(array: Array) -> Operations:
    return NUMPY if isinstance(array, np.ndarray) else TORCH
