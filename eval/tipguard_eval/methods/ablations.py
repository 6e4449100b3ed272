"""The guard with one part taken out. These run only when `--only` names them."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch

from tipguard import TipGuard
from tipguard.basins.base import Advice, Annealing, AnyBasin, Tilt
from tipguard.basins.inputs import View
from tipguard.control.policy import Policy
from tipguard.files import cache_root
from tipguard.hf.calibration.profile import prepare
from tipguard.hf.loading import Model, Tokenizer
from tipguard_eval.harness.method import Method
from tipguard_eval.methods import guard, literal


def _defaults(model: Model, tokenizer: Tokenizer) -> list[AnyBasin]:
    prepared = prepare(model, tokenizer, Policy.of(), cache_root())
    return [prepared.profile.place(basin, torch.device("cpu")) for basin in prepared.basins]


def _without_context(model: Model, tokenizer: Tokenizer, **options: Any) -> TipGuard:
    """Every state has the spin of plain text."""
    plain, basins = literal.centroids(model, tokenizer)[0].float().cpu(), _defaults(model, tokenizer)
    for at, basin in enumerate(basins):
        if spins := basin.spins:
            fixed = replace(
                spins, axis=torch.zeros_like(spins.axis), offset=plain @ spins.axis + spins.offset
            )
            basins[at] = replace(basin, spins=fixed)
    return TipGuard(model, tokenizer, basins=basins, **options)


type Edit = Callable[[Sequence[Advice]], Sequence[Advice]]


def _edited(basin: AnyBasin, edit: Edit) -> AnyBasin:
    """The basin, with its advice passed through `edit`."""

    def advise(self: AnyBasin, state: Any, view: View) -> Sequence[Advice]:
        return edit(type(basin).advise(self, state, view))

    kind: type[AnyBasin] = type(type(basin).__name__, (type(basin),), {"advise": advise})
    return kind(**{field.name: getattr(basin, field.name) for field in fields(basin) if field.init})


def _with_advice(edit: Edit, model: Model, tokenizer: Tokenizer, **options: Any) -> TipGuard:
    basins = [_edited(basin, edit) for basin in _defaults(model, tokenizer)]
    return TipGuard(model, tokenizer, basins=basins, **options)


def _no_tilt(advice: Sequence[Advice]) -> list[Advice]:
    return [one._replace(penalties=0 * one.penalties) if isinstance(one, Tilt) else one for one in advice]


def _no_annealing(advice: Sequence[Advice]) -> list[Advice]:
    return [one for one in advice if not isinstance(one, Annealing)]


ABLATIONS = [
    guard.guard_method("no-context", build=_without_context),
    guard.guard_method("no-tilt", build=partial(_with_advice, _no_tilt)),
    guard.guard_method("no-annealing", build=partial(_with_advice, _no_annealing)),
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
