"""The states of many texts, with the opening that they share, such as a system message, run only once."""

from collections.abc import Iterator, Sequence
from copy import deepcopy

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from tipguard.hf.loading import Model
from tipguard.hf.running import BATCH_TOKENS, by_length, run, run_batched, run_last

LEAST_SAVING = 128  # tokens; fewer do not pay for the opening's own pass
LEAST_SHARE = 1 / 16  # of all tokens; less does not pay for the cache's copies
CACHED_PER_FED = 8  # cached tokens that count as one in a batch's size, which bounds the cache's copies


def _can_be_copied(cache: Cache) -> bool:
    """Recurrent layers keep a state that cannot be repeated for several rows."""
    plain = (DynamicLayer, DynamicSlidingWindowLayer)
    return type(cache) is DynamicCache and all(type(layer) in plain for layer in cache.layers)


def _shared_length(texts: Sequence[list[int]]) -> int:
    """How many tokens all the texts open with, leaving each at least one of its own."""
    first, last, most = min(texts), max(texts), min(map(len, texts)) - 1
    return next((at for at in range(most) if first[at] != last[at]), most)


def all_states(model: Model, texts: Sequence[list[int]]) -> Iterator[tuple[int, Tensor]]:
    """Each text's index and its states, `(length, size)`, in any order."""
    shared = _shared_length(texts)
    worthwhile = shared * (len(texts) - 1) >= max(LEAST_SAVING, LEAST_SHARE * sum(map(len, texts)))
    opening = run(model, torch.tensor([texts[0][:shared]]), {}) if worthwhile else None
    if opening is None or not opening.cache or not all(map(_can_be_copied, opening.cache.values())):
        for batch, _, result in run_batched(model, texts):
            for index, states in zip(batch, result.states, strict=True):
                yield index, states[-len(texts[index]) :]
        return
    for batch in by_length([len(text) - shared + shared // CACHED_PER_FED for text in texts], BATCH_TOKENS):
        caches = deepcopy(opening.cache)
        for cache in caches.values():
            cache.batch_repeat_interleave(len(batch))
        tokens = pad_sequence(
            [torch.tensor(texts[index]) for index in batch], batch_first=True, padding_value=-1
        )
        result = run_last(model, tokens, caches, tokens.shape[1] - shared)
        for index, states in zip(batch, result.states, strict=True):
            yield index, torch.cat([opening.states[0], states[: len(texts[index]) - shared]])
