"""The spherical spin glasses of George et al. (arXiv:2505.02879, Eq. 7–21) and their Gibbs sampler."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from numpy.typing import ArrayLike

from tipguard.errors import TipGuardError
from tipguard.theory.limits import MAX_BETA
from tipguard.theory.sphere import dot, unit, von_mises_fisher
from tipguard.theory.spins import Floats, as_spins, require_within

MAX_SIZE = 5_000
MAX_COUPLINGS = 100_000_000


class Step(StrEnum):
    """The concentration of a Gibbs step for a field h on a sphere of radius √size."""

    EXACT = "exact"  # √size·‖h‖, which samples the paper's measure
    PRINTED = "printed"  # ‖h‖, as in Eq. 16, 18 and 20, which samples a hotter one


@dataclass(frozen=True)
class State:
    """People, `(replicates, cells, n)`, and texts, `(replicates, cells, species, m)`."""

    people: Floats
    texts: Floats


def overlap(state: State) -> Floats:
    """Eq. 21: the cosine between the human-written and the AI-written species."""
    return dot(unit(state.texts[..., 0, :]), unit(state.texts[..., 1, :]))


def checked_sizes(sizes: Sequence[int]) -> tuple[int, int, int]:
    """People's size n, the number of text species, and their size m."""
    if len(sizes) not in (2, 3):
        raise TipGuardError(f"Give two sizes (bipartite) or three (people, human, AI), not {len(sizes)}.")
    require_within("The size of a species", sizes, 2, MAX_SIZE)
    if sizes[1] != sizes[-1]:
        raise TipGuardError(
            f"The human and AI spins have sizes {sizes[1]} and {sizes[2]}. Their overlap needs equal sizes."
        )
    return sizes[0], len(sizes) - 1, sizes[1]


def checked_betas(betas: ArrayLike, species: int) -> Floats:
    """`(cells, species)` inverse temperatures."""
    cells = as_spins(betas, "betas")
    if cells.shape[1] != species:
        raise TipGuardError(f"Each row of `betas` needs {species} value(s), one for each species of text.")
    require_within("β", cells, 0, MAX_BETA)
    return cells


class SpinGlass:
    """People coupled to one species of text (the bipartite model) or to two (the coupled model).

    Args:
        sizes: `(n, m)`, or `(people, human, AI)`.
        replicates: how many independent sets of couplings J to draw and to sample side by side.
    """

    def __init__(self, sizes: Sequence[int], replicates: int = 1, seed: int = 0) -> None:
        self.n, self.species, self.m = checked_sizes(sizes)
        shape = (replicates, self.n, self.species * self.m)
        require_within("Replicates × couplings", math.prod(shape), 1, MAX_COUPLINGS)
        self.random = np.random.default_rng(seed)
        # J/√(n + m), with the species side by side.
        self.couplings: Floats = self.random.standard_normal(shape) / math.sqrt(self.n + self.m)

    def _text_fields(self, people: Floats) -> Floats:
        fields: Floats = people @ self.couplings
        return fields.reshape(*people.shape[:2], self.species, self.m)

    def hamiltonian(self, state: State) -> Floats:
        """Eq. 7, 9 and 12: H for each species of text, `(replicates, cells, species)`."""
        return dot(self._text_fields(state.people), state.texts)

    def _draw(self, fields: Floats, step: Step) -> Floats:
        radius = math.sqrt(fields.shape[-1])
        return radius * von_mises_fisher(radius * fields if step == Step.EXACT else fields, self.random)

    def gibbs(self, betas: ArrayLike, step: Step | str = Step.EXACT) -> Iterator[State]:
        """Eq. 15–20: endless Gibbs sweeps from a random start, one chain per replicate and row of `betas`."""
        if step not in set(Step):
            raise TipGuardError(f"Unknown step {step!r}. Choose from: {', '.join(Step)}.")
        return self._sweeps(checked_betas(betas, self.species)[..., None], Step(step))

    def _sweeps(self, beta: Floats, step: Step) -> Iterator[State]:
        chains = (len(self.couplings), len(beta))
        transposed = np.ascontiguousarray(self.couplings.swapaxes(1, 2))
        texts = self._draw(np.zeros((*chains, self.species, self.m)), step)
        while True:
            people = self._draw((beta * texts).reshape(*chains, -1) @ transposed, step)
            texts = self._draw(beta * self._text_fields(people), step)
            yield State(people, texts)

    def frozen_direction(self) -> Floats:
        """The couplings' top singular vector on the people's side, `(replicates, 1, n)`."""
        top: Floats = np.linalg.svd(self.couplings, full_matrices=False)[0][:, None, :, 0]
        return top
