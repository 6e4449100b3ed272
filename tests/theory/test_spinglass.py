import subprocess
import sys
from itertools import islice

import numpy as np
import pytest
from scipy.signal import lfilter
from scipy.stats import kstest, vonmises_fisher

from tipguard import TipGuardError
from tipguard.theory.diagnostics import count_peaks, effective_draws, split_r_hat
from tipguard.theory.limits import critical_beta, energy_limit, ground_state, order_limit
from tipguard.theory.metropolis import bowl_curvature, metropolis
from tipguard.theory.sphere import dot, unit, von_mises_fisher
from tipguard.theory.spinglass import SpinGlass, State


@pytest.mark.parametrize("size", [2, 3, 20])
def test_a_mixed_batch_of_draws_follows_scipys_law(size):
    random = np.random.default_rng(size)
    concentrations = np.array([0.1, 4, 60, 1e5])
    means = unit(random.normal(size=(4, size)))
    draws = von_mises_fisher(np.tile(concentrations[:, None] * means, (3000, 1, 1)), random)
    assert np.allclose(dot(draws, draws), 1)
    for ours, mean, concentration in zip(draws.swapaxes(0, 1), means, concentrations, strict=True):
        theirs = vonmises_fisher.rvs(mean, concentration, 3000, random_state=random)
        for direction in (mean, random.normal(size=size)):
            assert kstest(ours @ direction, theirs @ direction).pvalue > 1e-3


def test_a_zero_field_gives_uniform_draws():
    draws = von_mises_fisher(np.zeros((4000, 3)), np.random.default_rng(0))
    assert kstest(draws @ unit(np.ones(3)), "uniform", (-1, 2)).pvalue > 1e-3


def mean_over_chain(glass, betas, measure, step="exact", steps=300):
    return np.mean([measure(state) for state in islice(glass.gibbs(betas, step), 100, steps)], axis=(0, 1))


@pytest.mark.parametrize(("sizes", "beta"), [((6, 4), [1.0]), ((5, 3, 3), [1.2, 0.4])])
def test_the_exact_step_samples_the_papers_measure_and_the_printed_one_does_not(sizes, beta):
    glass, random = SpinGlass(sizes), np.random.default_rng(1)
    people = np.sqrt(glass.n) * unit(random.normal(size=(1, 200_000, glass.n)))
    texts = np.sqrt(glass.m) * unit(random.normal(size=(1, 200_000, len(beta), glass.m)))
    uniform = glass.hamiltonian(State(people, texts))[0]
    expected = np.average(uniform, axis=0, weights=np.exp(uniform @ beta))
    exact, printed = (
        mean_over_chain(glass, [beta] * 200, glass.hamiltonian, step).mean(axis=0)
        for step in ("exact", "printed")
    )
    assert exact == pytest.approx(expected, abs=0.04)
    assert printed[0] < 0.75 * expected[0]


@pytest.mark.parametrize(("n", "m"), [(200, 200), (320, 80)])
def test_energy_and_order_match_the_closed_forms_on_both_sides_of_the_critical_beta(n, m):
    glass = SpinGlass((n, m), replicates=3)
    betas, frozen = critical_beta(n, m) * np.array([0.4, 0.75, 1.5, 3, 50]), glass.frozen_direction()

    def measure(state):
        return np.stack([glass.hamiltonian(state)[..., 0] / (n + m), dot(state.people, frozen) ** 2 / n], -1)

    energy, order = mean_over_chain(glass, betas[:, None], measure, steps=400).T
    # A finite matrix's top singular value lies a few percent under its limit.
    assert energy == pytest.approx([energy_limit(beta, n, m) for beta in betas], rel=0.04)
    assert order == pytest.approx([order_limit(beta, n, m) for beta in betas], abs=0.08)
    assert energy[-1] == pytest.approx(ground_state(n, m), rel=0.04)


@pytest.mark.parametrize(
    ("n", "m", "beta_c"), [(400, 400, 1.4142135623730951), (696, 198, 1.5518514699500896)]
)
def test_the_two_phases_meet_at_the_critical_beta(n, m, beta_c):
    assert critical_beta(n, m) == pytest.approx(beta_c)
    for limit in (energy_limit, order_limit):
        assert limit(beta_c + 1e-9, n, m) == pytest.approx(limit(beta_c - 1e-9, n, m), abs=1e-8)


def test_metropolis_gives_the_high_temperature_energy():
    sizes, cells = (40, 20, 20), [[0, 0]] + [[0.5, 0.3]] * 60
    energy, accepted = np.mean(list(islice(metropolis(cells, sizes, dimension=6), 100, 600)), axis=0)
    assert (energy[0], accepted[0]) == (0, 1)
    assert energy[1:].mean() == pytest.approx(0.34 * bowl_curvature(sizes, 6), rel=0.15)


def test_diagnostics_on_chains_whose_behaviour_is_known():
    noise = np.random.default_rng(0).normal(size=(4, 4000))
    assert split_r_hat(noise) < 1.01
    assert split_r_hat(noise + np.linspace(0, 3, 4000)) > 1.2
    assert effective_draws(noise) == pytest.approx(16_000, rel=0.1)
    assert effective_draws(lfilter([1], [1, -0.8], noise)) == pytest.approx(16_000 * 0.2 / 1.8, rel=0.2)
    assert (count_peaks(noise[0]), count_peaks(noise[0] + 3 * np.sign(noise[1]))) == (1, 2)


@pytest.mark.parametrize(
    ("sizes", "betas", "step", "message"),
    [
        ((5, 4, 3), [1, 1], "exact", "sizes 4 and 3"),
        ((5,), [1], "exact", "two sizes"),
        ((5, 4), [-1], "exact", "β cannot be negative"),
        ((5, 4), [1, 1], "exact", "needs 1 value"),
        ((5, 10**6), [1], "exact", "out of range"),
        ((5, 4), [1], "fast", "exact, printed"),
    ],
)
def test_bad_input(sizes, betas, step, message):
    with pytest.raises(TipGuardError, match=message):
        SpinGlass(sizes).gibbs(betas, step)


def test_no_theory_module_imports_scipy_or_torch():
    code = (
        "import importlib, pkgutil, sys, tipguard.theory as theory\n"
        "for module in pkgutil.iter_modules(theory.__path__, 'tipguard.theory.'):\n"
        "    importlib.import_module(module.name)\n"
        "sys.exit(bool({'scipy', 'torch'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
