import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tipguard.basins.spins import EVIDENCE, SpinSpace
from tipguard.control import step
from tipguard.control.forecast import n_star
from tipguard.control.step import BAD, MEMORY, MeanField, lean
from tipguard.theory.tipping import unrounded_tipping_point


def space(**changes):
    return replace(SpinSpace.blank(1), axis=torch.ones(1), **{k: torch.tensor(v) for k, v in changes.items()})


@given(st.lists(st.floats(-2, 6), min_size=2, max_size=20), st.integers(1, 19))
def test_the_running_context_is_the_attention_weighted_mean(spins, split):
    field, states = MeanField([space(attention=[-1.0, 0.7])]), torch.tensor(spins)[None, :, None]
    running = field.start(states[:, :split], torch.ones(1, min(split, len(spins)), dtype=torch.bool))
    for state in states[:, split:].unbind(1):
        running = field.advance(running, state.float())
    weights = [math.exp(0.7 * spin) * MEMORY**age for age, spin in enumerate(spins[::-1])]
    expected = sum(weight * spin for weight, spin in zip(weights, spins[::-1], strict=True)) / sum(weights)
    assert lean(running, BAD).item() == pytest.approx(expected, abs=1e-4)


@given(st.lists(st.floats(-2, -0.1), min_size=1, max_size=8))
def test_n_star_is_the_papers_eq_1(spins):
    """On a line, with no forgetting: S_B = 0.5 and S_D = 0.9."""
    good, bad = 0.5, 0.9
    log_drift = math.log(good) + good**2
    fitted = space(attention=[good, bad], drift_weights=[log_drift] + [0.0] * EVIDENCE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(step, "MEMORY", 1.0)
        sums = MeanField([fitted]).start(torch.tensor(spins)[None, :, None], torch.ones(1, len(spins)).bool())
    found = n_star(fitted, sums[:, 0].numpy(), torch.zeros(1, EVIDENCE).numpy()).item()
    assert found == pytest.approx(
        unrounded_tipping_point([[spin] for spin in spins], [good], [bad]), rel=1e-4
    )
