"""The basic attention head of Johnson and Huo (arXiv:2508.01097)."""

import numpy as np
from numpy.typing import ArrayLike

from tipguard.theory.spins import Floats, as_spins


def context_vector(spins: ArrayLike) -> Floats:
    """The mean field N: the mean of `spins`, `(count, size)`, weighted by the last one's attention."""
    sequence = as_spins(spins, "spins")
    interactions = sequence @ sequence[-1]
    attention = np.exp(interactions - interactions.max())
    context: Floats = attention @ sequence / attention.sum()
    return context


def simulate_head(prompt: ArrayLike, vocabulary: ArrayLike, steps: int) -> list[int]:
    """Decode greedily, and return the index in `vocabulary` of each token. A tie goes to the first."""
    sequence = as_spins(prompt, "prompt")
    tokens = as_spins(vocabulary, "vocabulary", sequence.shape[1])
    emitted: list[int] = []
    for _ in range(steps):
        emitted.append(int(np.argmax(tokens @ context_vector(sequence))))
        sequence = np.vstack([sequence, tokens[emitted[-1]]])
    return emitted
