"""Running a user's model for the guard's own needs, leaving the model and the random state as they were."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache

from tipguard.errors import TipGuardError
from tipguard.hf.forward.precision import quick_products
from tipguard.hf.forward.tap import NO_STATES, Tapped, attach
from tipguard.hf.loading import Model

BATCH_TOKENS = 2048  # per forward pass, unless one row is longer
MOST_PADDING = 1 / 16  # of a batch's limit; about what one more pass would cost


class Pass(NamedTuple):
    tapped: Tapped
    scores: Tensor  # (rows, vocabulary) for the token after the last
    cache: Cache | None  # what continues this pass, if one was wanted and the model keeps one


def context_limit(model: Model) -> int:
    """The most tokens that the model can read."""
    return int(getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31)


def input_device(model: Model) -> torch.device:
    """Where to put token ids. If the embeddings are offloaded, accelerate moves the ids itself."""
    weight: Tensor = model.get_input_embeddings().weight
    return torch.device("cpu") if weight.is_meta else weight.device


@contextmanager
def without_dropout(model: Model) -> Iterator[None]:
    """Run as in evaluation, and then put each module's mode back."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def run(
    model: Model, tokens: Tensor, cache: Cache | None = None, count: int = 1, caching: bool = False
) -> Pass:
    """One forward pass over `tokens`, `(rows, length)` with -1 for padding.

    Given an earlier pass's `cache`, only the last `count` tokens are fed. With `caching`, one is begun.
    """
    tokens = tokens.to(input_device(model))
    mask, fed = (tokens >= 0).long(), slice(None if cache is None else -count, None)
    optional = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, fed], "logits_to_keep": 1}
    # The class's own forward, so that a compiled one is not compiled again for these shapes.
    forward = type(model).forward
    accepted = inspect.signature(forward).parameters
    inputs: dict[str, Any] = {name: value for name, value in optional.items() if name in accepted}
    recurrent = cache is not None and all(cache.is_linear)  # with no attention, it masks only what it is fed
    inputs |= {
        "input_ids": tokens.clamp(min=0)[:, fed],
        "attention_mask": mask[:, fed] if recurrent else mask,
    }
    inputs |= {} if cache is None else {"cache": cache}
    tap = attach(model)
    products = quick_products(model.dtype, inputs["input_ids"])
    with tap.aside(), torch.no_grad(), without_dropout(model), products:
        output = forward(model, **inputs, use_cache=caching or cache is not None, return_dict=True)
        tapped = tap.latest
    if tapped is None:
        raise TipGuardError(NO_STATES)
    return Pass(tapped, output.logits[:, -1].float(), output.get("cache"))


def padded(rows: Sequence[Sequence[int]]) -> Tensor:
    """The rows as one tensor on the CPU, with -1 for the padding on their left."""
    width = max(map(len, rows))
    return torch.tensor([[-1] * (width - len(row)) + list(row) for row in rows], device="cpu")


def by_length(lengths: Sequence[int], tokens: int) -> list[list[int]]:
    """Row numbers, longest first, in batches with little padding that hold at most `tokens`, or one row."""
    batches: list[list[int]] = []
    width = padding = 0
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        padding += width - lengths[row]
        if not batches or (len(batches[-1]) + 1) * width > tokens or padding > MOST_PADDING * tokens:
            batches.append([])
            width, padding = lengths[row], 0
        batches[-1].append(row)
    return batches


def run_batched(model: Model, rows: Sequence[Sequence[int]]) -> Iterator[tuple[list[int], Pass]]:
    """Run every row, padded on the left. Yields the row numbers and the pass of each batch."""
    for batch in by_length([len(row) for row in rows], BATCH_TOKENS):
        yield batch, run(model, padded([rows[row] for row in batch]))
