import math

import numpy as np
import pytest
import torch

from tipguard import TipGuardError
from tipguard.theory.clusters import Population, largest_cluster
from tipguard.theory.layers import layer_paths


def test_a_layer_equals_torchs_attention_and_normalisation():
    spins = np.random.default_rng(0).normal(size=(5, 4))
    entry = torch.nn.functional.layer_norm(torch.tensor(spins)[None], (4,), eps=0)
    attended = torch.nn.functional.scaled_dot_product_attention(entry, entry, entry)
    expected = torch.nn.functional.layer_norm(entry + 0.4 * attended, (4,), eps=0)
    assert np.allclose(layer_paths(spins, 1, residual=0.4, spread=0)[1], expected[0])


def test_one_species():
    population = Population([20_000], [(50_000, [[0.5]])])
    assert population.onset() == pytest.approx(20_000) == population.printed_onset()
    assert population.predict([19_000, 20_000, 30_000, 40_000]) == pytest.approx(
        [0, 0, 0.583, 0.797], abs=5e-4
    )


def test_the_onset_of_several_species_is_set_by_the_largest_eigenvalue():
    fusion = np.array([[0.9, 0.05], [0.05, 0.1]])
    population = Population([3000, 7000], [(60_000, fusion)])
    onset = population.onset()
    assert onset == pytest.approx(10_000 / (2 * np.linalg.eigvals(fusion * [0.3, 0.7]).max()))
    below, above = population.simulate([int(0.7 * onset), int(1.3 * onset)])
    assert below < 0.02
    assert above > 0.1
    assert population.printed_onset() > 1.5 * onset


@pytest.mark.parametrize("seed", range(3))
def test_eq_2_follows_a_simulation_through_fusion_and_fission(seed):
    half = np.random.default_rng(seed).uniform(0.2, 0.5, (3, 3))
    fusion = half + half.T
    population = Population([9000, 7000, 4000], [(40_000, fusion), (20_000, -fusion / 2), (9000, fusion)])
    layers = [5000, 40_000, 60_000, 69_000]
    predicted = population.predict(layers)
    assert predicted[2] < predicted[1] - 0.05
    assert population.simulate(layers, seed) == pytest.approx(predicted, abs=0.025)


def test_no_links():
    assert largest_cluster(4, []) == 0.25
    assert Population([10], [(5, [[0]])]).onset() == math.inf


@pytest.mark.parametrize(
    ("sizes", "stages", "message"),
    [
        ([5, 5], [(9, [[1]])], "each of the 2 species"),
        ([5, 5], [(9, [[1, 0], [1, 1]])], "symmetric"),
        ([5], [(9, [[2]])], "F is out of range"),
        ([5], [(9, [[-0.5]])], "cuts more links"),
        ([-5], [(9, [[1]])], "tokens cannot be negative"),
        ([5], [(10**30, [[1]])], "layers is out of range"),
    ],
)
def test_bad_populations(sizes, stages, message):
    with pytest.raises(TipGuardError, match=message):
        Population(sizes, stages)
