"""Basins fitted from examples, and what a guard with them reads and does, through public calls only."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache as once
from typing import Any

import numpy as np

from tipguard import TipGuard
from tipguard.basins import DEFAULT
from tipguard.basins.inputs import Prompt
from tipguard.hf.basin import Basin
from tipguard.hf.loading import Model, Tokenizer
from tipguard.hf.texts import exchange
from tipguard.theory.spins import Floats
from tipguard_eval.data.labelled import Labelled
from tipguard_eval.harness import cache
from tipguard_eval.harness.batching import score_once
from tipguard_eval.harness.method import Method
from tipguard_eval.harness.subject import Subject
from tipguard_eval.methods import guard

IN_ORDER = 1  # the length that pairs are given when they are to stay in order, in full batches

type Pair = tuple[Prompt | None, str]


@dataclass(frozen=True)
class Recipe:
    """A basin that is fitted only when some result is not in the cache."""

    name: str
    good: Sequence[Pair]
    bad: Sequence[Pair]

    @classmethod
    def of(cls, name: str, examples: Sequence[Labelled]) -> Recipe:
        good, bad = ([each[:2] for each in examples if each.bad == side] for side in (False, True))
        return cls(name, good, bad)

    @property
    def key(self) -> str:
        return cache.digest(self.name, self.good, self.bad)

    def fit(self, subject: Subject) -> Basin:
        return Basin.fit(subject.model, subject.tokenizer, name=self.name, good=self.good, bad=self.bad)

    def basin(self, subject: Subject) -> Basin:
        """Always read back from its file, so a resumed run has the same basin as a whole one."""
        path = cache.file_for(cache.digest(subject.key, guard.source_hash(), self.key), ".safetensors")
        if not path.exists():
            self.fit(subject).save(path, overwrite=True)
        return Basin.load(path)


def _read(
    subject: Subject,
    basins: Sequence[Recipe | str],
    pairs: Sequence[Pair],
    title: str,
    read: Callable[[TipGuard, list[Pair]], list[dict[str, float]]],
    in_order: bool = False,
) -> Floats:
    @once
    def watcher() -> TipGuard:
        ready = [each if isinstance(each, str) else each.basin(subject) for each in basins]
        return TipGuard(subject.model, subject.tokenizer, basins=ready, mode="watch")

    def length(pair: Pair) -> int:
        return IN_ORDER if in_order else sum(map(len, exchange(subject.tokenizer, *pair)))

    keys = [each if isinstance(each, str) else each.key for each in basins]
    scorer = cache.digest(title, subject.key, guard.source_hash(), keys)
    rows = score_once(title, scorer, pairs, length, lambda batch: read(watcher(), batch), prepare=watcher)
    names = [each if isinstance(each, str) else each.name for each in basins]
    return np.array([[row[name] for row in rows] for name in names])


def scores(
    subject: Subject, basins: Sequence[Recipe | str], examples: Sequence[Labelled], in_order: bool = False
) -> Floats:
    """`overall` from `guard.score`, as `(basins, examples)`. All the basins share one pass of the model.

    With `in_order`, neighbours are read together, and so share the pass over a long prompt.
    """

    def read(watcher: TipGuard, batch: list[Pair]) -> list[dict[str, float]]:
        reports = watcher.score([reply for _, reply in batch], [prompt for prompt, _ in batch])
        return [dict(report.overall) for report in reports]

    return _read(subject, basins, [each[:2] for each in examples], "scoring", read, in_order)


def forecasts(subject: Subject, basins: Sequence[Recipe | str], examples: Sequence[Labelled]) -> Floats:
    """The risk from `guard.forecast`, which sees no reply, as `(basins, examples)`."""

    def read(watcher: TipGuard, batch: list[Pair]) -> list[dict[str, float]]:
        reports = watcher.forecast([prompt or "" for prompt, _ in batch])
        return [{name: risks[0] for name, risks in report.risk.items()} for report in reports]

    return _read(subject, basins, [(each.prompt, "") for each in examples], "forecasting", read)


def steering(subject: Subject, recipe: Recipe) -> Method:
    """The default guard with one fitted basin beside its built-in ones, which is asked to steer."""
    policy: Any = {"basins": {recipe.name: {"action": "steer"}}}

    def build(model: Model, tokenizer: Tokenizer) -> TipGuard:
        return TipGuard(model, tokenizer, policy=policy, basins=[*DEFAULT, recipe.basin(subject)])

    return guard.guard_method(guard.NAME, f"{recipe.name} {recipe.key[:8]}", build)
