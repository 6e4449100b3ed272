"""The spin-glass results of George et al. (arXiv:2505.02879), and the model's true transition."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
from rich.progress import Progress

from tipguard.errors import TipGuardError
from tipguard.theory import limits, metropolis
from tipguard.theory.diagnostics import count_peaks, density, effective_draws, normality, split_r_hat
from tipguard.theory.sphere import dot
from tipguard.theory.spinglass import SpinGlass, Step, checked_betas, checked_sizes, overlap
from tipguard.theory.spins import Floats, as_spins, require_within
from tipguard_eval.papers.flitz.transition import cold_level, critical_temperature
from tipguard_eval.papers.tables import read_json

PAPER_BETAS = (0, 0.5, 1, 1.25, 1.5, 2)
# The cells (β_human, β_AI) that Fig. 5 shows with more than one peak.
PAPER_MULTIMODAL = ((0, 1), (0.5, 1.25), (1.25, 2), (1.5, 2))
THINNING = 10
ENERGY_STEPS, ENERGY_BURN_IN = 1200, 200
TRANSITION_STEPS = 600  # the first half is burn-in
SIGNIFICANCE = 0.05
CHECK_CHAINS = 4
NULL_DRAWS = 4000
MAX_BETAS = 12
# Spin components drawn in one run, which is about half an hour of one core.
MAX_WORK = 50_000_000_000


def _kept[Draw](
    draws: Iterable[Draw], burn_in: int, steps: int, every: int, bar: Progress, label: str
) -> Iterator[Draw]:
    return islice(bar.track(islice(draws, steps), total=steps, description=label), burn_in, None, every)


@dataclass(frozen=True)
class Grid:
    """The settings of Fig. 5. The first half of the steps is burn-in, and every tenth of the rest is kept."""

    sizes: Sequence[int] = (20, 20, 20)
    betas: Sequence[float] = PAPER_BETAS
    steps: int = 2000
    replicates: int = 100
    step: Step = Step.EXACT

    def __post_init__(self) -> None:
        if checked_sizes(self.sizes)[1] != 2:
            raise TipGuardError("The overlap grid needs three sizes: people, human texts and AI texts.")
        require_within("The number of βs", len(self.betas), 1, MAX_BETAS)
        checked_betas(self.cells, 2)
        require_within("The number of steps", self.steps, 200, 100_000)
        require_within("The number of replicates", self.replicates, 1, 1000)
        work = self.steps * self.replicates * len(self.cells) * sum(self.sizes)
        require_within("Steps × replicates × cells × sizes", work, 1, MAX_WORK)

    @property
    def cells(self) -> Floats:
        """Every pair (β_human, β_AI)."""
        return np.array(list(product(self.betas, repeat=2)), dtype=np.float64)


def _verdicts(samples: Floats) -> tuple[Any, Floats]:
    return np.apply_along_axis(count_peaks, -1, samples), normality(samples)


def _convergence(grid: Grid, seed: int, bar: Progress) -> dict[str, Any]:
    """Several chains from different starts on the first replicate's couplings."""
    glass = SpinGlass(grid.sizes, seed=seed)
    sweeps = glass.gibbs(np.repeat(grid.cells, CHECK_CHAINS, axis=0), grid.step)
    states = _kept(sweeps, grid.steps // 2, grid.steps, THINNING, bar, "Convergence")
    draws = np.stack([(overlap(state), glass.hamiltonian(state).sum(axis=-1)) for state in states], axis=-1)
    chains = draws.reshape(2, len(grid.cells), CHECK_CHAINS, -1)
    return {
        "chains": CHECK_CHAINS,
        "draws": chains[0, 0].size,
        "r_hat": dict(zip(("overlap", "energy"), split_r_hat(chains), strict=True)),
        "effective_draws": dict(zip(("overlap", "energy"), effective_draws(chains), strict=True)),
    }


def study_overlaps(grid: Grid, seed: int, bar: Progress) -> dict[str, Any]:
    """Fig. 5 over replicates, beside the same tests on overlaps of independent, uniform spins."""
    glass = SpinGlass(grid.sizes, grid.replicates, seed)
    states = _kept(glass.gibbs(grid.cells, grid.step), grid.steps // 2, grid.steps, THINNING, bar, "Overlaps")
    samples = np.stack([overlap(state) for state in states], axis=-1)
    peaks, p_values = _verdicts(samples)
    # The cosine of two uniform directions has this law exactly.
    half = (glass.m - 1) / 2
    null_peaks, null_p = _verdicts(
        2 * np.random.default_rng(seed).beta(half, half, (NULL_DRAWS, samples.shape[-1])) - 1
    )
    flagged = np.array([tuple(cell) in PAPER_MULTIMODAL for cell in grid.cells])
    groups = {
        "the paper's multimodal cells": (peaks[:, flagged], p_values[:, flagged]),
        "other cells": (peaks[:, ~flagged], p_values[:, ~flagged]),
        "independent draws": (null_peaks, null_p),
    }
    axis = np.linspace(-1, 1, 101)
    return {
        "grid": grid,
        "cells": grid.cells,
        "first_replicate": {
            "samples": samples[0],
            "peaks": peaks[0],
            "shapiro_p": p_values[0],
            "kde": {"overlap": axis, "density": [density(cell, axis) for cell in samples[0]]},
        },
        "multimodal": (peaks > 1).mean(axis=0),
        "not_normal": (p_values < SIGNIFICANCE).mean(axis=0),
        "rates": {
            name: {
                "n": counts.size,
                "multimodal": np.mean(counts > 1),
                "not_normal": np.mean(p < SIGNIFICANCE),
            }
            for name, (counts, p) in groups.items()
            if counts.size
        },
        "convergence": _convergence(grid, seed, bar),
    }


def study_energy(points: int, seed: int, bar: Progress) -> dict[str, Any]:
    """Fig. 3 on a `points` × `points` grid of β from 0 to 2, and its fit to c·(β_human² + β_AI²)."""
    betas = np.linspace(0, 2, points)
    cells = np.array(list(product(betas, repeat=2)), dtype=np.float64)
    moves = metropolis.metropolis(cells, seed=seed)
    draws = _kept(moves, ENERGY_BURN_IN, ENERGY_STEPS, 1, bar, "Energy diagram")
    energy, acceptance = np.mean(list(draws), axis=0)
    radius = dot(cells, cells)
    curvature = energy @ radius / (radius @ radius)
    return {
        "betas": betas,
        "energy": energy.reshape(points, points),
        "acceptance": acceptance.reshape(points, points),
        "curvature": curvature,
        "r_squared": 1 - np.mean((energy - curvature * radius) ** 2) / energy.var(),
        "high_temperature_curvature": metropolis.bowl_curvature(),
    }


def study_transition(sizes: Sequence[int], seed: int, bar: Progress) -> dict[str, Any]:
    """The bipartite model's energy and order parameter against T/T_c: both steps, and the closed forms."""
    if len(sizes) != 2:
        raise TipGuardError(f"The bipartite model needs two sizes, not {len(sizes)}.")
    glass = SpinGlass(sizes, replicates=4, seed=seed)
    n, m, frozen = glass.n, glass.m, glass.frozen_direction()
    reduced = np.arange(1, 17) / 8
    betas = limits.critical_beta(n, m) / reduced
    result: dict[str, Any] = {
        "sizes": sizes,
        "critical_beta": limits.critical_beta(n, m),
        "ground_state": limits.ground_state(n, m),
        "reduced_temperature": reduced,
        "betas": betas,
        "limit": {
            "energy": np.array([limits.energy_limit(beta, n, m) for beta in betas]),
            "order": np.array([limits.order_limit(beta, n, m) for beta in betas]),
        },
    }
    for step in Step:
        sweeps = glass.gibbs(betas[:, None], step)
        states = _kept(sweeps, TRANSITION_STEPS // 2, TRANSITION_STEPS, 2, bar, f"Transition, {step} step")
        draws = [(glass.hamiltonian(s)[..., 0] / (n + m), dot(s.people, frozen) ** 2 / n) for s in states]
        energy, order = np.mean(draws, axis=(0, 2))
        error = np.abs(energy / result["limit"]["energy"] - 1).max()
        result[step.value] = {"energy": energy, "order": order, "largest_energy_error": error}
    return result


def read_sweep(path: Path) -> dict[str, Any]:
    """The JSON result of `eval flitz` or `eval sweep`, as similarity/cold level against T/T_c."""
    content = read_json(path, ["temperatures", "mean_cosine"])
    temperatures, means = as_spins([content["temperatures"], content["mean_cosine"]], f"{path}")
    require_within(f"A similarity in {path}", means, 0, 1)
    critical = critical_temperature(temperatures, means)
    if not 0 < critical < np.inf:
        raise TipGuardError(
            f"Similarity never halves in {path}, so it has no T_c. Sweep higher temperatures."
        )
    return {
        "name": str(content.get("model", path.stem)),
        "critical_temperature": critical,
        "reduced_temperature": temperatures / critical,
        "order": means / cold_level(means),
    }
