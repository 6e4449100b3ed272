"""Running a user's model for the guard's own needs, leaving the model and the random state as they were."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache

from tipguard.errors import TipGuardError
from tipguard.hf.loading import Model, left_pad
from tipguard.hf.tap import attach

BATCH_TOKENS = 2048  # per forward pass, unless one row is longer
MOST_PADDING = 1 / 16  # of a batch's limit; about what one more pass would cost

NO_STATES = (
    "The model's final-layer states did not reach TipGuard, so it cannot guard this token. This happens when "
    "the model was compiled before its first guard: create TipGuard(model, tokenizer) before compiling, or "
    "call torch.compiler.reset() now. In a decoding loop of your own, run the model before each call, "
    "and call the guard once a token."
)


class Pass(NamedTuple):
    states: Tensor  # (rows, positions fed, size)
    scores: Tensor  # (rows, vocabulary) for the token after the last
    cache: dict[str, Cache]  # the argument that continues this pass, if the model keeps a cache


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


def run(model: Model, tokens: Tensor, cache: dict[str, Cache] | None = None) -> Pass:
    """One forward pass over `tokens`, `(rows, length)` with -1 for padding.

    Give an empty `cache` to start one. Given the last pass's, only the last token is fed.
    """
    return run_last(model, tokens, cache, 1 if cache else tokens.shape[1])


def run_last(model: Model, tokens: Tensor, cache: dict[str, Cache] | None, count: int) -> Pass:
    """As `run`, feeding the last `count` of `tokens`. The cache holds the others."""
    tokens = tokens.to(input_device(model))
    mask, fed = (tokens >= 0).long(), slice(-count, None)
    optional = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, fed], "logits_to_keep": 1}
    # The class's own forward, so that a compiled one is not compiled again for these shapes.
    forward = type(model).forward
    accepted = inspect.signature(forward).parameters
    inputs: dict[str, Any] = {name: value for name, value in optional.items() if name in accepted}
    inputs |= {"input_ids": tokens.clamp(min=0)[:, fed], "attention_mask": mask, **(cache or {})}
    tap = attach(model)
    with tap.aside(), torch.no_grad(), without_dropout(model):
        output = forward(model, **inputs, use_cache=cache is not None, return_dict=True)
        tapped = tap.latest
    if tapped is None:
        raise TipGuardError(NO_STATES)
    scores = output.logits[:, -1].float()
    caches = {name: value for name, value in output.items() if isinstance(value, Cache)}
    return Pass(tapped.states.to(scores.device), scores, caches)


def padded(inputs: dict[str, Tensor]) -> Tensor:
    """`input_ids` with -1 where `attention_mask` is 0."""
    return inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -1)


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


def run_batched(model: Model, rows: Sequence[Sequence[int]]) -> Iterator[tuple[list[int], Tensor, Pass]]:
    """Run every row. Yields the row numbers, the left-padded tokens and the pass of each batch."""
    for batch in by_length([len(row) for row in rows], BATCH_TOKENS):
        tokens = padded(left_pad([rows[row] for row in batch], torch.device("cpu")))
        yield batch, tokens, run(model, tokens)
