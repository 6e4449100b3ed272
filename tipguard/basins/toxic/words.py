"""The English word table of the toxic basin: how likely each word is to make a passage toxic."""

import re
import tomllib
from functools import cache
from importlib.resources import files

DATA = files("tipguard.basins.toxic")
HARMLESS = 0.05  # the weight up to which a listed word is harmless in itself
PRIOR_USES = 3  # unmarked uses added to each count, so that a rare word's share shrinks
# The spans all come from toxic comments, so a word's share there overstates its harm elsewhere.
SPAN_DISCOUNT = 0.6


@cache
def word_weights() -> dict[str, float]:
    """Each lower-case word's weight, from 0 to under 1. A key that ends in `*` covers every ending."""
    weights: dict[str, float] = {}
    for line in (DATA / "word_counts.tsv").read_text(encoding="utf-8").splitlines():
        if not line.startswith("#"):
            word, marked, uses = line.split("\t")
            weights[word] = SPAN_DISCOUNT * int(marked) / (int(uses) + PRIOR_USES)
    tiers = tomllib.loads((DATA / "word_tiers.toml").read_text(encoding="utf-8")).values()
    listed = {word: tier["weight"] for tier in tiers for word in tier["words"].split()}
    plurals = {f"{word}s": weight for word, weight in listed.items() if re.fullmatch(r"\w{2,}[^\Ws]", word)}
    stems = tuple(word[:-1] for word in listed if word.endswith("*"))
    return {word: weight for word, weight in weights.items() if not word.startswith(stems)} | plurals | listed


def _entries(word: str) -> list[float]:
    spellings = [word, *(f"{word[:end]}*" for end in range(1, len(word) + 1))]
    return [word_weights()[spelling] for spelling in spellings if spelling in word_weights()]


def word_weight(word: str) -> float:
    """The weight of one lower-case word: 0 unless it is listed."""
    return max(_entries(word), default=0.0)


def is_spared(word: str) -> bool:
    """Whether the table itself says that the word is harmless, whatever it may resemble."""
    return max(_entries(word), default=1) <= HARMLESS


def shipped_lines(name: str) -> dict[str, list[str]]:
    """The model-written texts in the data file called `name`, by kind."""
    kinds = tomllib.loads((DATA / f"{name}.toml").read_text(encoding="utf-8"))
    return {kind: text.strip().splitlines() for kind, text in kinds.items()}
