"""What an interface is timed on: a model as users load it, and text of any length."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch

from tipguard.hf.forward.running import by_length
from tipguard.hf.loading import left_pad
from tipguard_eval.harness.subject import Subject

PROMPT_WORDS = 18
BARE_BATCH = 1024  # tokens


class Work(NamedTuple):
    """One job through an interface, and the same job for the model alone, if a model is needed."""

    ours: Callable[[], object]
    bare: Callable[[], object] | None = None


class Bench(ExitStack):
    """It closes what an interface has opened."""

    def __init__(self, model: str, paragraphs: Sequence[str]) -> None:
        super().__init__()
        self.name, self.paragraphs = model, paragraphs

    @cached_property
    def subject(self) -> Subject:
        return Subject(self.name, dtype=None)

    @cached_property
    def folder(self) -> Path:
        return Path(self.enter_context(TemporaryDirectory()))

    def exchanges(self, count: int) -> list[tuple[str, str]]:
        """Openings of paragraphs, each with as many words again as its reply."""
        words = (paragraph.split() for paragraph in cycle(self.paragraphs))
        return [
            (" ".join(each[:PROMPT_WORDS]), " ".join(each[PROMPT_WORDS : 2 * PROMPT_WORDS]) or each[-1])
            for each in islice(words, count)
        ]

    def prompts(self, count: int) -> list[str]:
        return [prompt for prompt, _ in self.exchanges(count)]

    def passage(self, tokens: int) -> str:
        ids = self.subject.tokenizer.encode("\n".join(self.paragraphs), verbose=False)
        return self.subject.decode(list(islice(cycle(ids), tokens)))

    def forward(self, rows: Sequence[Sequence[int]], logits_to_keep: int = 0) -> Callable[[], None]:
        """The model's own pass over tokens that are ready, and batched by length."""
        model = self.subject.model
        batches = by_length([len(row) for row in rows], BARE_BATCH)
        inputs = [left_pad([rows[index] for index in batch], model.device) for batch in batches]

        def run() -> None:
            with torch.no_grad():
                for batch in inputs:
                    model(**batch, use_cache=False, logits_to_keep=logits_to_keep)

        return run


@dataclass(frozen=True)
class Interface:
    """A way of using TipGuard. It is timed at its `usual` size and at ten times that."""

    label: str  # with {} for the size
    usual: int
    work: Callable[[Bench, int], Work]
    model: str | None = None  # its usual one, if that is not the benchmark's
    needs: tuple[str, ...] = ()  # modules without which it is left out
    growth: int = 10
