"""TF-IDF cosine with the weights fitted on each pair of texts alone, in closed form.

This equals scikit-learn's default `TfidfVectorizer` fitted on the two texts, which is what George et al.
(arXiv:2505.02879) ran. With two documents the IDF takes only two values, so nothing needs fitting.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from tipguard.errors import TipGuardError
from tipguard.theory.spins import Floats

# Finds the same words as scikit-learn's `\b\w\w+\b`, since a greedy run of word characters is whole.
WORD = re.compile(r"\w\w+")
# The IDF of a word in one text of the two, ln((1 + 2) / (1 + 1)) + 1. A word in both has IDF 1.
UNSHARED_IDF = 1 + math.log(1.5)
# How many texts' word counts are kept at once: enough for references and for the rows of a heatmap.
CACHED_TEXTS = 512


def words(text: str) -> list[str]:
    """The lower-cased words of two or more characters."""
    return WORD.findall(text.lower())


def _norm(counts: Counter[str], shared: list[int]) -> float:
    """The length of a text's TF-IDF vector, given the counts of its words that the other text has too."""
    whole, common = math.hypot(*counts.values()), math.hypot(*shared)
    return math.sqrt(UNSHARED_IDF**2 * (whole**2 - common**2) + common**2)


def _cosine(first: Counter[str], second: Counter[str]) -> float:
    shared = first.keys() & second.keys()
    if not shared:
        return 0.0
    left, right = [first[word] for word in shared], [second[word] for word in shared]
    return sum(map(int.__mul__, left, right, strict=True)) / (_norm(first, left) * _norm(second, right))


def pair_cosines(texts_a: Sequence[str], texts_b: Sequence[str]) -> Floats:
    """The cosine of `texts_a[i]` with `texts_b[i]`, from 0 to 1. A text with no words scores 0.

    >>> pair_cosines(["a red rose", "a red rose"], ["A red rose!", "blue sky"]).round(3).tolist()
    [1.0, 0.0]
    """
    if len(texts_a) != len(texts_b):
        raise TipGuardError(f"Cannot pair {len(texts_a)} texts with {len(texts_b)}. Give as many of each.")

    @lru_cache(CACHED_TEXTS)
    def count(text: str) -> Counter[str]:
        return Counter(words(text))

    return np.array([_cosine(count(a), count(b)) for a, b in zip(texts_a, texts_b, strict=True)])
