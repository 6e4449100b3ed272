"""The few array operations that the per-token code is written in, for torch and for numpy.

A step is about a hundred operations on small arrays, run when the model has just emptied the processor's
caches. There, numpy's cost per operation is a third of torch's. So on a CPU the same code runs on numpy
views of the tensors, and on any other device on the tensors themselves. A lone row on a CPU drops its
batch axis too, so that most of its operations are on plain numbers.
"""

import math
import operator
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
    at: Callable[[Array, Array], Array]  # from each row of a table, one column
    column: Callable[[Array], Array]  # a value for each row, to go with a table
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
    at=lambda table, index: table.gather(1, index[:, None])[:, 0],
    column=lambda values: values[:, None],
    top=lambda values, count: values.topk(count, sorted=False).indices,
    search=torch.searchsorted,
    lower=lambda table, index, amount: table.scatter_reduce_(
        1, index, table.gather(1, index) - amount, "amin"
    ),
    may_be_true=lambda flags: True,
)
NUMPY = Operations(
    view=lambda tensor: tensor.numpy(force=True)[()],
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
    at=lambda table, index: table[np.arange(len(index)), index],
    column=TORCH.column,
    top=lambda values, count: (-values).argpartition(count)[:, :count],
    search=np.ndarray.searchsorted,
    lower=_lower_few,
    may_be_true=lambda flags: bool(np.count_nonzero(flags)),
)
# Its elementwise operations take numbers only. `top` and `lower` are for advice, which is always batched.
LONE = NUMPY._replace(
    view=lambda tensor: tensor.numpy(force=True)[0],
    exp=math.exp,
    log1p=math.log1p,
    sigmoid=lambda value: (1 + math.tanh(value / 2)) / 2,
    at_least=max,
    at_most=min,
    where=lambda flag, chosen, other: chosen if flag else other,
    largest=lambda values: values[values.argmax()],
    pick=np.ndarray.take,
    at=operator.getitem,
    column=lambda value: value,
    may_be_true=bool,
)


def as_batch(lone: Array) -> Array:
    """Give a lone row's value its batch axis back."""
    batch = np.asarray(lone)[None]
    return batch.astype(np.float32) if batch.dtype == float else batch


def operations_on(device: torch.device) -> Operations:
    return NUMPY if device.type == "cpu" else TORCH


def operations_for(array: Array) -> Operations:
    """Those for a value that each row has one of, or for any array of a batch."""
    if isinstance(array, np.ndarray):
        return NUMPY
    return LONE if isinstance(array, (np.generic, float, int)) else TORCH
