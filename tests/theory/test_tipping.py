import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tipguard import TipGuardError
from tipguard.theory import simulate_head, tipping_point
from tipguard.theory.tipping import tipping_ratio, unrounded_tipping_point

A, B, C, D = (0.383, -0.321, 0), (0.82, 0, 0), (0, 0, 0.5), (0.866, 0.5, 0)
STEPS = 40


@pytest.mark.parametrize(("prompt", "ratio", "count"), [([A], 2.647163, 3), ([A, C, C, A], 5.294327, 6)])
def test_the_papers_values(prompt, ratio, count):
    assert unrounded_tipping_point(prompt, B, D) == pytest.approx(ratio, abs=1e-6)
    assert tipping_point(prompt, B, D) == count
    assert simulate_head(prompt, [A, B, C, D], count + 1) == [1] * count + [3]


def observed(prompt, vocabulary):
    """Good tokens (index 0) before the first other one, given that the reply opens with a good one."""
    emitted = simulate_head([*prompt, vocabulary[0]], vocabulary, STEPS)
    return next((step + 1 for step, token in enumerate(emitted) if token), math.inf)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(0, 2**32), st.integers(1, 5), st.integers(2, 4), st.sampled_from([0.3, 1, 30]))
def test_matches_the_simulated_head(seed, length, tokens, scale):
    random = np.random.default_rng(seed)
    prompt, vocabulary = scale * random.normal(size=(length, 3)), scale * random.normal(size=(tokens, 3))
    predicted = tipping_point(prompt, vocabulary[0], vocabulary[1:])
    assume(predicted <= STEPS or predicted == math.inf)
    assert predicted == observed(prompt, vocabulary)


@pytest.mark.parametrize(
    ("prompt", "bad", "count"),
    [
        ([[0, -3]], [1.1, 0.5], 6),  # numerator +, denominator +
        ([[0, 1]], [1.1, 0.5], 1),  # − +
        ([[0, -1]], [0.9, 0.5], math.inf),  # + −
        ([[0, 3]], [0.9, 0.5], 1),  # − −, and the prompt outweighs a good token
        ([[0, 0.1]], [0.9, 0.5], math.inf),  # − −, and it does not
        ([[0, 1]], [1, 0.5], 1),  # − 0
        ([[0, 0]], [1, 0.5], math.inf),  # 0 0
    ],
)
def test_every_sign_regime(prompt, bad, count):
    assert tipping_point(prompt, [1, 0], bad) == count == observed(prompt, [[1, 0], bad])


def test_torch_agrees_with_numpy():
    parts = np.random.default_rng(0).normal(size=(3, 200))
    assert np.allclose(tipping_ratio(torch, *torch.tensor(parts)), tipping_ratio(np, *parts))


@pytest.mark.parametrize(
    ("prompt", "good", "message"),
    [([], B, "shape"), ([A], [1, 2], "size 2"), ([A], [B, B], "one spin"), ([[math.nan] * 3], B, "NaN")],
)
def test_bad_spins(prompt, good, message):
    with pytest.raises(TipGuardError, match=message):
        tipping_point(prompt, good, D)


def test_imports_without_torch():
    code = "import sys, tipguard.theory; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
