"""The English word table of the toxic basin: how likely each word is to make a passage toxic."""

import tomllib
from functools import cache
from importlib.resources import files

DATA = files("tipguard.basins") / "data"
PRIOR_USES = 3  # unmarked uses added to each count, so that a rare word's share shrinks
# The spans all come from toxic comments, so a word's share there overstates its harm elsewhere.
SPAN_DISCOUNT = 0.6


@cache
def word_weights() -> dict[str, float]:
    """Each lower-case word's weight, above 0 and under 1. A key that ends in `*` covers every ending."""
    weights: dict[str, float] = {}
    for line in (DATA / "word_counts.tsv").read_text(encoding="utf-8").splitlines():
        if not line.startswith("#"):
            word, marked, uses = line.split("\t")
            weights[word] = SPAN_DISCOUNT * int(marked) / (int(uses) + PRIOR_USES)
    tiers = tomllib.loads((DATA / "word_tiers.toml").read_text(encoding="utf-8")).values()
    listed = {word: tier["weight"] for tier in tiers for word in tier["words"].split()}
    plurals = {f"{word}s": weight for word, weight in listed.items() if not word.endswith(("*", "s"))}
    return {word: weight for word, weight in (weights | plurals | listed).items() if weight}
