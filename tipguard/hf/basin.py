"""`Basin`: your own kind of bad reply, fitted from examples."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from tipguard.basins.fitted import Card, Fitted, check_name
from tipguard.basins.storage import load_basin, save_basin
from tipguard.control.teaching import FOLDS, HeldOut, teach
from tipguard.errors import TipGuardError
from tipguard.hf import lessons
from tipguard.hf.calibration import read_vocabulary, take_fingerprint
from tipguard.hf.lessons import Example
from tipguard.hf.loading import Model, Tokenizer, check_tokenizer
from tipguard.hf.tap import language_model
from tipguard.progress import progress_bar


@dataclass(frozen=True, eq=False, repr=False)
class Basin(Fitted):
    """A kind of bad reply, for one model. Give it to `TipGuard(basins=[...])` to watch and steer by it.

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
        model, examples = language_model(model), lessons.encode(tokenizer, good, bad)
        card_for = partial(Card, name, _short(model.name_or_path), take_fingerprint(model, tokenizer))
        with progress_bar() as progress:
            reading = progress.add_task(f"Reading the examples of {name}", total=len(examples))
            lesson = lessons.read(model, examples, partial(progress.advance, reading))
            fitting = progress.add_task("Fitting and cross-validating", total=FOLDS + 1)
            vocabulary = read_vocabulary(model, tokenizer, len(lesson.counts.bad))
            basin, held_out = teach(lesson, vocabulary, card_for, partial(progress.advance, fitting))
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


def _short(name: str) -> str:
    """A folder's path would tell whoever is given the file about the machine that made it."""
    return Path(name).resolve().name if name and Path(name).is_dir() else name
