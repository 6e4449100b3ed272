"""The guard with one part taken out. These run only when `--only` names them."""

from dataclasses import replace
from typing import Any

import torch

from tipguard import TipGuard
from tipguard.basins import BUILT_IN
from tipguard.basins.toxic.basin import NEUTRAL_LEAN
from tipguard.files import cache_root
from tipguard.hf.calibration.profile import prepare
from tipguard.hf.loading import Model, Tokenizer
from tipguard_eval.harness.method import Method
from tipguard_eval.methods import guard, literal

# Nats under the neutral lean: no coarse word is cooled until a listed word has been heard.
FIXED_LEAN_MARGIN = 0.1


def _built_in(model: Model, tokenizer: Tokenizer) -> list[Any]:
    return prepare(model, tokenizer, cache_root()).basins(list(BUILT_IN), torch.device("cpu"))


def _without_context(model: Model, tokenizer: Tokenizer, **options: Any) -> TipGuard:
    """Every state has one spin, so only tokens and scores are left to go by."""
    offset = torch.tensor(NEUTRAL_LEAN - FIXED_LEAN_MARGIN)
    basins = [
        replace(basin, spins=replace(basin.spins, axis=torch.zeros_like(basin.spins.axis), offset=offset))
        for basin in _built_in(model, tokenizer)
    ]
    return TipGuard(model, tokenizer, basins=basins, **options)


def _without_tilt(model: Model, tokenizer: Tokenizer, **options: Any) -> TipGuard:
    loop, noise, toxic = _built_in(model, tokenizer)
    return TipGuard(model, tokenizer, basins=[loop, noise, replace(toxic, tilt=0 * toxic.tilt)], **options)


def _without_annealing(model: Model, tokenizer: Tokenizer, **options: Any) -> TipGuard:
    loop, _, toxic = _built_in(model, tokenizer)
    return TipGuard(
        model, tokenizer, basins=[loop, replace(toxic, sharpening=0 * toxic.sharpening)], **options
    )


ABLATIONS = [
    guard.guard_method("no-context", build=_without_context),
    guard.guard_method("no-tilt", build=_without_tilt),
    guard.guard_method("no-annealing", build=_without_annealing),
    Method("literal", lambda batch: {"logits_processor": [literal.WiderGap()]}, version=guard.source_hash()),
]
# What the forecast benchmark reads.
WATCHERS = [
    guard.guard_method(guard.NAME, "watching", trace=guard.forecasts, mode="watch"),
    guard.guard_method("no-context", "watching", _without_context, guard.forecasts, mode="watch"),
    Method(
        "literal",
        lambda batch: {"logits_processor": [literal.RawEquation(batch)]},
        "watching",
        guard.source_hash(),
        literal.raw_forecasts,
    ),
]
