"""The states of many texts, with each opening that several share, such as a system message, run only once."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from tipguard.hf.forward.running import BATCH_TOKENS, by_length, run, run_batched
from tipguard.hf.loading import Model
from tipguard.model.pieces import shared_length

LEAST_SAVING = 128  # tokens; fewer do not pay for the opening's own pass
LEAST_SHARE = 1 / 16  # of all tokens; less does not pay for the cache's copies
BRANCHINGS = 6  # places at which texts part, past which no shared opening is looked for
CACHED_PER_FED = 8  # cached tokens that count as one in a batch's size, which bounds the cache's copies


def _can_be_copied(cache: Cache) -> bool:
    """Recurrent layers keep a state that cannot be repeated for several rows."""
    plain = (DynamicLayer, DynamicSlidingWindowLayer)
    return type(cache) is DynamicCache and all(type(layer) in plain for layer in cache.layers)


def _shared_length(texts: Sequence[list[int]]) -> int:
    """How many tokens all the texts open with, leaving each at least one of its own."""
    return min(shared_length(min(texts), max(texts)), min(map(len, texts)) - 1)


def _families(texts: Sequence[list[int]], rows: list[int], depth: int) -> list[list[int]]:
    """The sorted `rows` in groups that share more than all of them do, where that pays; then the rest."""
    shared, found, rest = _shared_length([texts[row] for row in rows]), [], []
    for _, branch in groupby(rows, lambda row: texts[row][shared]):
        own = list(branch)
        for family in _families(texts, own, depth - 1) if depth and 1 < len(own) < len(rows) else [own]:
            further = _shared_length([texts[row] for row in family]) - shared
            if further * (len(family) - 1) - shared >= LEAST_SAVING:
                found.append(family)
            else:
                rest += family
    return [*found, rest] if rest else found


def all_states(model: Model, texts: Sequence[list[int]]) -> Iterator[tuple[int, Tensor]]:
    """Each text's index and its states, `(length, layers, size)`, in any order."""
    for family in _families(texts, sorted(range(len(texts)), key=texts.__getitem__), BRANCHINGS):
        for index, states in _family_states(model, [texts[row] for row in family]):
            yield family[index], states


def _family_states(model: Model, texts: Sequence[list[int]]) -> Iterator[tuple[int, Tensor]]:
    shared = _shared_length(texts)
    worthwhile = shared * (len(texts) - 1) >= max(LEAST_SAVING, LEAST_SHARE * sum(map(len, texts)))
    opening = run(model, torch.tensor([texts[0][:shared]]), caching=True) if worthwhile else None
    if opening is None or opening.cache is None or not _can_be_copied(opening.cache):
        for batch, result in run_batched(model, texts):
            for index, states in zip(batch, result.tapped.states(), strict=True):
                yield index, states[-len(texts[index]) :]
        return
    before = opening.tapped.states()[0]
    for batch in by_length([len(text) - shared + shared // CACHED_PER_FED for text in texts], BATCH_TOKENS):
        cache = deepcopy(opening.cache)
        cache.batch_repeat_interleave(len(batch))
        tokens = pad_sequence(
            [torch.tensor(texts[index]) for index in batch], batch_first=True, padding_value=-1
        )
        result = run(model, tokens, cache, tokens.shape[1] - shared)
        for index, states in zip(batch, result.tapped.states(), strict=True):
            yield index, torch.cat([before, states[: len(texts[index]) - shared]])
