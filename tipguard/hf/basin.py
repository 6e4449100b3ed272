"""`Basin`: your own kind of bad reply, fitted from examples."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from tipguard.basins.fitted.basin import Card, Fitted, check_name
from tipguard.errors import TipGuardError
from tipguard.fitting.cross_validation import FOLDS, HeldOut, fit_basin
from tipguard.hf.calibration.calibrating import examine
from tipguard.hf.calibration.examples import Example, encode, read
from tipguard.hf.calibration.lab import ModelLab
from tipguard.hf.forward.tap import language_model
from tipguard.hf.loading import Model, Tokenizer, check_tokenizer
from tipguard.hf.scoring.transcripts import acceptable
from tipguard.progress import progress_bar
from tipguard.reading import examples as example_files
from tipguard.reading.columns import Layout
from tipguard.store.catalogue import ExampleFile
from tipguard.store.files import load_basin, save_basin


@dataclass(frozen=True, eq=False, repr=False)
class Basin(Fitted):
    """A kind of bad reply, for one model. Give it to `TipGuard(basins=[...])` to guard against it.

    Attributes:
        name: its key in reports.
        quality: its cross-validated AUROC, false alarms and catches, and whether the examples `separates`.
        held_out: each example's cross-validated probability of being bad. It is not saved.

    Example:
        >>> refund = Basin.fit(model, tokenizer, name="refund", good=good, bad=bad)
        >>> guard = TipGuard(model, tokenizer, basins=["loop", "noise", "toxic", refund])
    """

    held_out: HeldOut | None = None

    @classmethod
    def fit(
        cls, model: Model, tokenizer: Tokenizer, *, name: str, good: Iterable[Example], bad: Iterable[Example]
    ) -> Self:
        """Fit a basin from 8 to 100,000 examples a side. The model reads each once, and is not changed.

        An example is a reply, or a `(prompt, reply)` pair whose prompt is a string or chat messages.
        With prompts, the basin can steer from a reply's first token.
        """
        check_name(name)
        check_tokenizer(tokenizer)
        model, examples = language_model(model), encode(tokenizer, good, bad)
        fingerprint, vocabulary = examine(model, tokenizer)
        card_for = partial(Card, name, _short(model.name_or_path), fingerprint)
        with progress_bar() as progress:
            reading = progress.add_task(f"Reading the examples of {name}", total=len(examples))
            known = read(model, vocabulary, examples, partial(progress.advance, reading))
            fitting = progress.add_task("Fitting and cross-validating", total=FOLDS + 1)
            lab = ModelLab(model, tokenizer, vocabulary)
            basin, held_out = fit_basin(known, lab, card_for, partial(progress.advance, fitting))
            progress.advance(fitting)
        return cls(**vars(basin), held_out=held_out)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The basin that `save` or `tipguard fit` wrote. The guard checks that it is its model's."""
        return cls(**vars(load_basin(path)))

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write one safetensors file, which holds none of the examples."""
        target = Path(path).expanduser()
        if target.exists() and not overwrite:
            raise TipGuardError(f"{target} already exists. Choose another path, or pass overwrite=True.")
        save_basin(self, target)

    def __repr__(self) -> str:
        return f"Basin(name={self.name!r}, model={self.model!r}, quality={self.quality})"


def fit_rows(model: Model, tokenizer: Tokenizer, name: str, examples: example_files.Examples) -> Basin:
    """`Basin.fit` on examples from files. An error names the file and the line."""
    sides = {"good": examples.good, "bad": examples.bad}

    def given(example: example_files.Example) -> Any:
        try:
            prompt = acceptable(tokenizer, example.prompt)
        except TipGuardError as error:
            raise TipGuardError(f"{example.path}, line {example.line} {error}") from error
        return example.reply if prompt is None else (prompt, example.reply)

    good, bad = ([given(one) for one in side] for side in sides.values())
    try:
        return Basin.fit(model, tokenizer, name=name, good=good, bad=bad)
    except TipGuardError as error:
        if not (named := re.match(r"(good|bad)\[(\d+)\]", str(error))):
            raise
        one = sides[named[1]][int(named[2])]
        raise TipGuardError(f"{one.path}, line {one.line}{str(error)[named.end() :]}") from error


def fit_file(model: Model, tokenizer: Tokenizer, file: ExampleFile) -> Basin:
    """The basin of a policy's `examples`. Nobody is shown its quality, so a useless one is refused."""
    examples = example_files.read_examples(file.path, Layout(), example_files.Labels())
    basin = fit_rows(model, tokenizer, file.name, examples)
    if not basin.quality.separates:
        raise TipGuardError(
            f"The examples in {file.path} do not separate (AUROC {basin.quality.auroc:.2f}), so the basin "
            f"{file.name!r} would act by chance. Run `tipguard fit` on them to see which it gets wrong."
        )
    return basin


def _short(name: str) -> str:
    """A folder's path would tell whoever is given the file about the machine that made it."""
    return Path(name).resolve().name if name and Path(name).is_dir() else name
