"""The model behind Fig. 3 of George et al. (arXiv:2505.02879), sampled by Metropolis updates.

It differs from the paper's Eq. 9–14: every person and every text is a unit vector, and a pair interacts by
J_ij·X_i·F_j/√(n + m).
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from tipguard.theory.sphere import dot, unit
from tipguard.theory.spinglass import checked_betas, checked_sizes
from tipguard.theory.spins import Floats

# The authors' settings: people, human texts and AI texts; each vector's size; the proposal's deviation.
SIZES = (116, 33, 33)
DIMENSION = 50
STEP = 0.1


def bowl_curvature(sizes: Sequence[int] = SIZES, dimension: int = DIMENSION) -> float:
    """The variance of H at β = 0. Far above any transition, ⟨βH⟩ is this times β²."""
    n, _, m = checked_sizes(sizes)
    return n * m / (n + m) / dimension


def metropolis(
    betas: ArrayLike, sizes: Sequence[int] = SIZES, dimension: int = DIMENSION, seed: int = 0
) -> Iterator[tuple[Floats, Floats]]:
    """Endless steps that move every vector at once, with one chain for each row of `betas`.

    Yields each chain's energy Σ β·H, and 1 where it accepted the move.
    """
    n, species, m = checked_sizes(sizes)
    beta = checked_betas(betas, species)
    random = np.random.default_rng(seed)
    couplings = random.standard_normal((species * m, n), np.float32) / math.sqrt(n + m)
    shape, by_species = (len(beta), n + species * m, dimension), (len(beta), species, -1)

    def noise() -> Floats:
        return random.standard_normal(shape, np.float32)  # type: ignore[return-value]

    def energy(vectors: Floats) -> Floats:
        fields = couplings @ vectors[:, :n]
        return dot(beta, dot(fields.reshape(by_species), vectors[:, n:].reshape(by_species)))

    state = unit(noise())
    current = energy(state)
    while True:
        proposal = unit(state + STEP * noise())
        proposed = energy(proposal)
        accepted = current - proposed < random.standard_exponential(len(beta))
        state[accepted] = proposal[accepted]
        current = np.where(accepted, proposed, current)
        yield current, accepted.astype(np.float64)
