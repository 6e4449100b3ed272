"""Making `generate` go on from the middle of a reply, as if it had never stopped."""

from collections.abc import Mapping
from typing import Any

from transformers import Cache, DynamicCache, StaticCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from tipguard.hf.stream.request import Request


def cache_in(output: Mapping[str, Any]) -> Cache | None:
    """The cache that `generate` returned, unless it has no room for a further token."""
    cache = output.get("cache")
    return None if isinstance(cache, StaticCache) else cache


def _keeps_every_token(layer: Any) -> bool:
    within_window = type(layer) is DynamicSlidingWindowLayer and layer.get_seq_length() < layer.sliding_window
    return within_window or type(layer) is DynamicLayer


def cropped(cache: Cache | None, length: int) -> Cache | None:
    """The cache cut to `length` tokens, or none if it has forgotten or merged some of those."""
    if not (length and type(cache) is DynamicCache and all(map(_keeps_every_token, cache.layers))):
        return None
    if excess := cache.get_seq_length() - length:
        cache.crop(-excess)
    return cache


def settings_from(
    request: Request, kept: int, retry: tuple[Cache | None, float] | None = None
) -> dict[str, Any]:
    """The arguments of an attempt that begins `kept` tokens into the reply.

    A `retry` has a cache in place of any that the user gave, and the seconds that have gone.
    """
    config, settings = request.config, dict(request.settings)
    settings |= {"max_new_tokens": request.most_tokens - kept, "max_length": None}
    if retry is None:
        return settings
    cache, seconds = retry
    settings = {name: value for name, value in settings.items() if not isinstance(value, Cache)}
    if cache is not None:
        settings |= {"cache": cache, "cache_implementation": None}
    if config.min_new_tokens:
        settings["min_new_tokens"] = max(config.min_new_tokens - kept, 0)
    if config.begin_suppress_tokens and kept:
        settings["begin_suppress_tokens"] = None
    if config.exponential_decay_length_penalty:
        start, factor = config.exponential_decay_length_penalty
        settings["exponential_decay_length_penalty"] = (start - kept, factor)
    if config.max_time:
        settings["max_time"] = config.max_time - seconds
    return settings
