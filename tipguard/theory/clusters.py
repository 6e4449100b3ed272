"""Eq. 2 of Johnson and Huo (arXiv:2508.01097): the giant cluster that tokens form as layers link them."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from tipguard.errors import TipGuardError
from tipguard.theory.spins import Floats, as_spins, require_within

MAX_TOKENS = 1_000_000
MAX_LAYERS = 5_000_000
MAX_SPECIES = 50
# At the onset itself Newton's method only halves its error each step.
NEWTON_STEPS = 40


def growth(shares: Floats, exposure: Floats) -> float:
    """The largest eigenvalue of exposure·diag(shares). A giant cluster exists where it exceeds 1."""
    root = np.sqrt(shares)
    return float(np.linalg.eigvalsh(root[:, None] * exposure * root)[-1])


def giant_cluster(shares: Floats, exposure: Floats) -> float:
    """Eq. 2: the share G of all tokens in the giant cluster.

    Args:
        shares: N_s/N for each species.
        exposure: 2·Σ_L′ F_sr(L′)/N, `(species, species)`. For one species it is the mean number of links.
    """
    if growth(shares, exposure) <= 1:
        return 0.0
    parts = shares.copy()
    for _ in range(NEWTON_STEPS):
        outside = shares * np.exp(-exposure @ parts)
        parts -= np.linalg.solve(np.eye(len(shares)) - outside[:, None] * exposure, parts - shares + outside)
    return float(parts.sum())


def largest_cluster(count: int, links: ArrayLike) -> float:
    """The share of `count` tokens in the largest connected group, given `(links, 2)` token indices."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    first, second = np.asarray(links, dtype=np.int32).reshape(-1, 2).T
    graph = coo_array((np.ones(len(first)), (first, second)), shape=(count, count))
    return float(np.bincount(connected_components(graph, directed=False)[1]).max() / count)


class Population:
    """Species of tokens, and how strongly each pair of species fuses at each layer.

    Args:
        sizes: N_s, the number of tokens in each species.
        stages: `(layers, F)` in order, where the symmetric matrix F holds for that many layers. Each layer
            tries one random pair of tokens, and links it with probability F_sr. A negative F_sr is the
            probability of fission: one link between those two species is cut.
    """

    def __init__(self, sizes: Sequence[int], stages: Sequence[tuple[int, ArrayLike]]) -> None:
        require_within("The number of species", len(sizes), 1, MAX_SPECIES)
        require_within("The number of stages", len(stages), 1, MAX_LAYERS)
        require_within("The number of tokens", [*sizes, sum(sizes)], 1, MAX_TOKENS)
        lengths = [layers for layers, _ in stages]
        require_within("The number of layers", [*lengths, sum(lengths)], 1, MAX_LAYERS)
        self.sizes, self.tokens, self.layers = np.array(sizes), sum(sizes), sum(lengths)
        self.shares = self.sizes / self.tokens
        self.lengths, self.ends = np.array(lengths), np.cumsum(lengths)
        self.fusion = np.stack([self._as_fusion(matrix) for _, matrix in stages])
        if np.cumsum(self.lengths[:, None, None] * self.fusion, axis=0).min() < -1e-9:
            raise TipGuardError("A negative F cuts more links than were made. Shorten that stage.")

    def _as_fusion(self, matrix: ArrayLike) -> Floats:
        fusion = as_spins(matrix, "F")
        if fusion.shape != (len(self.sizes),) * 2 or not np.allclose(fusion, fusion.T):
            raise TipGuardError(f"F must be symmetric, with a row for each of the {len(self.sizes)} species.")
        require_within("F", fusion, -1, 1)
        return fusion

    def exposure(self, layer: float) -> Floats:
        """2·Σ_{L′ ≤ layer} F(L′)/N, the matrix in the exponent of Eq. 2."""
        spent = np.clip(layer - (self.ends - self.lengths), 0, self.lengths)
        exposure: Floats = 2 * np.tensordot(spent, self.fusion, axes=1) / self.tokens
        return exposure

    def predict(self, layers: Sequence[int]) -> Floats:
        """G(L) from Eq. 2."""
        return np.array([giant_cluster(self.shares, self.exposure(layer)) for layer in layers])

    def onset(self) -> float:
        """L_c, or `math.inf` if no giant cluster forms. For a constant F it is N / 2λ_max(F·diag(N_s/N))."""
        from scipy.optimize import brentq

        def excess(layer: float) -> float:
            return growth(self.shares, self.exposure(layer)) - 1

        # The eigenvalue is convex within a stage, so it cannot pass 1 and return between two stage ends.
        return next(
            (float(brentq(excess, 0, end)) for end in self.ends.tolist() if excess(end) > 0), math.inf
        )

    def printed_onset(self) -> float:
        """The paper's estimate N/2F̄, with F averaged over all pairs of tokens and all layers."""
        mean_links = float(self.shares @ self.exposure(self.layers) @ self.shares)
        return self.layers / mean_links if mean_links > 0 else math.inf

    def simulate(self, layers: Sequence[int], seed: int = 0) -> Floats:
        """The largest cluster at each of the ascending `layers`, from making and cutting links one by one."""
        random = np.random.default_rng(seed)
        pairs = random.integers(self.tokens, size=(self.layers, 2))
        low, high = np.sort(np.repeat(np.arange(len(self.sizes)), self.sizes)[pairs], axis=1).T
        chance = self.fusion[np.repeat(np.arange(len(self.ends)), self.lengths), low, high]
        acts = random.random(self.layers) < np.abs(chance)
        made, cut = acts & (chance > 0), np.full(self.layers, self.layers)
        # The links between two species are alike, so cutting the newest is as good as cutting any.
        live: dict[tuple[int, int], list[int]] = {}
        for layer in np.flatnonzero(acts).tolist():
            links = live.setdefault((int(low[layer]), int(high[layer])), [])
            if made[layer]:
                links.append(layer)
            elif links:
                cut[links.pop()] = layer
        standing = (pairs[:layer][made[:layer] & (cut[:layer] >= layer)] for layer in layers)
        return np.array([largest_cluster(self.tokens, links) for links in standing])
