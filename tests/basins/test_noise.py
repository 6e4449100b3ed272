import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tipguard import Sampling
from tipguard.basins.noise import STRAY_GAP, stray_masses


@given(
    st.integers(0, 1000),
    st.floats(1.01, 5),
    st.sampled_from([0, 50, 5000]),
    st.sampled_from([1.0, 0.95, 0.5]),
    st.sampled_from([0.0, 0.01, 0.1]),
)
def test_stray_mass_is_what_the_real_warpers_leave(seed, temperature, top_k, top_p, min_p):
    logits = 3 * torch.randn(2, 2000, generator=torch.Generator().manual_seed(seed))
    gaps = logits.amax(1, keepdim=True) - logits
    scores = TopKLogitsWarper(top_k or 2000)(None, logits / temperature)
    scores = MinPLogitsWarper(min_p)(None, TopPLogitsWarper(top_p)(None, scores))
    expected = (scores.softmax(1) * (gaps > STRAY_GAP)).sum(1)
    probs = logits.softmax(1)
    found, _ = stray_masses(probs, probs.amax(1), Sampling(True, temperature, top_k, top_p, min_p))
    assert found.tolist() == pytest.approx(expected.tolist(), abs=0.04 if top_p < 1 else 1e-4)
