"""The multilayer results of Johnson and Huo (arXiv:2508.01097, Fig. 4) that need no language model."""

from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from rich.progress import Progress
from scipy.spatial.distance import pdist

from tipguard.errors import TipGuardError
from tipguard.theory.clusters import Population
from tipguard.theory.layers import layer_paths
from tipguard_eval.papers.tables import read_json
from tipguard_eval.papers.tipping.head import Spins

PATH_DRAWS = 200
CURVE_POINTS, SIMULATIONS = 61, 5


def example_population() -> Population:
    """Three species: the first fuses alone, then partly splits, then all three fuse together."""
    alone = np.array([[0.9, 0.02, 0.02], [0.02, 0.3, 0.02], [0.02, 0.02, 0.3]])
    splitting = np.diag([-0.6, 0.1, 0.1])
    return Population(
        [10_000, 6_000, 4_000], [(40_000, alone), (15_000, splitting), (35_000, np.full((3, 3), 0.5))]
    )


def read_population(path: Path) -> Population:
    """A JSON file: {"sizes": [600, 400], "stages": [{"layers": 2000, "F": [[0.9, 0.1], [0.1, 0.5]]}]}."""
    content = read_json(path, ["sizes", "stages"], [])
    try:
        sizes, stages = list(content["sizes"]), [(stage["layers"], stage["F"]) for stage in content["stages"]]
    except (TypeError, KeyError) as error:
        raise TipGuardError(f'{path}: give "sizes" as a list and each stage "layers" and "F".') from error
    if not all(isinstance(count, int) for count in [*sizes, *(layers for layers, _ in stages)]):
        raise TipGuardError(f'{path}: "sizes" and "layers" must be whole numbers.')
    return Population(sizes, stages)


def study_paths(
    spins: Spins, layers: int, residual: float, spread: float, seed: int, bar: Progress
) -> dict[str, Any]:
    """Fig. 4a: one draw of the layers' matrices in full, and how often each pair fuses over many draws."""
    if spins.values.shape[1] < 3:
        raise TipGuardError(
            "Layer normalisation leaves smaller spins no freedom. Give spins of size 3 or more."
        )
    path = layer_paths(spins.values, layers, residual, spread, seed)
    draws = bar.track(range(PATH_DRAWS), description="Token paths")
    ends = (layer_paths(spins.values, layers, residual, spread, seed + draw)[-1] for draw in draws)
    fused = np.array([pdist(end) for end in ends]) < pdist(path[0])
    return {
        "names": spins.names,
        "path": path,
        "pairs": ["–".join(pair) for pair in combinations(spins.names, 2)],
        "separations": np.array([pdist(layer) for layer in path]),
        "draws": PATH_DRAWS,
        "share_fused": fused.mean(axis=0),
    }


def study_clusters(population: Population, seed: int, bar: Progress) -> dict[str, Any]:
    """Fig. 4b–c: Eq. 2 and L_c, against direct simulations."""
    layers = np.unique(np.linspace(0, population.layers, CURVE_POINTS).astype(int)).tolist()
    predicted = population.predict(layers)
    runs = bar.track(range(SIMULATIONS), description="Cluster simulations")
    simulated = np.array([population.simulate(layers, seed + run) for run in runs])
    return {
        "sizes": population.sizes,
        "stage_ends": population.ends,
        "layers": layers,
        "predicted": predicted,
        "simulated": simulated,
        "mean_error": np.abs(simulated.mean(axis=0) - predicted).mean(),
        "largest_error": np.abs(simulated.mean(axis=0) - predicted).max(),
        "onset": population.onset(),
        "printed_onset": population.printed_onset(),
    }
