"""Making `generate` go on from the middle of a reply, as if it had never stopped."""

from collections.abc import Mapping
from typing import Any

from transformers import Cache, DynamicCache, StaticCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from tipguard.hf.request import Request

Caches = dict[str, Cache]  # by the name of the argument that takes them


def caches_in(output: Mapping[str, Any]) -> Caches:
    """The cache that `generate` returned, unless it has no room for a further token."""
    return {
        name: value
        for name, value in output.items()
        if isinstance(value, Cache) and not isinstance(value, StaticCache)
    }


def _keeps_every_token(layer: Any) -> bool:
    within_window = type(layer) is DynamicSlidingWindowLayer and layer.get_seq_length() < layer.sliding_window
    return within_window or type(layer) is DynamicLayer


def cropped(caches: Caches, length: int) -> Caches:
    """The caches cut to `length` tokens, or none if one has forgotten or merged some of those."""
    for cache in caches.values():
        if not (length and type(cache) is DynamicCache and all(map(_keeps_every_token, cache.layers))):
            return {}
        if excess := cache.get_seq_length() - length:
            cache.crop(-excess)
    return caches


def settings_from(request: Request, kept: int, caches: Caches | None, seconds: float) -> dict[str, Any]:
    """The arguments of an attempt that begins `kept` tokens and some `seconds` into the reply.

    `caches` is `None` for the first attempt, which may use one of the user's own.
    """
    config, settings = request.config, dict(request.settings)
    settings |= {"max_new_tokens": request.most_tokens - kept, "max_length": None}
    if caches is None:
        return settings
    settings = {name: value for name, value in settings.items() if not isinstance(value, Cache)}
    if caches:
        settings |= {**caches, "cache_implementation": None}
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
