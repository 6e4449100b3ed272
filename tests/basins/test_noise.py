import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from support import replies_for, tiny_model, tiny_tokenizer
from tipguard import Sampling
from tipguard.basins.inputs import Choosing
from tipguard.basins.noise import NoiseSettings, stray_masses

STRAY_GAP = NoiseSettings.stray_gap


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
    each = [torch.tensor([value] * 2) for value in (temperature, top_k, top_p, min_p)]
    found, _ = stray_masses(probs, probs.amax(1) * math.exp(-STRAY_GAP), Choosing(*each, top_k, None, None))
    assert found.tolist() == pytest.approx(expected.tolist(), abs=0.04 if top_p < 1 else 1e-4)


def test_a_hotter_reply_and_a_sentences_start_keep_more_tokens():
    tokenizer, scores = tiny_tokenizer(), -torch.arange(1200.0).log1p()[None] * 1.2

    def kept(temperature, text):
        replies = replies_for(tiny_model(), tokenizer, basins=["noise"])
        row = replies.open([5], Sampling(temperature=temperature), window=torch.ones(1, 2, 32))
        for token in [5, *tokenizer.encode(text)]:
            annealed = replies.step([row], torch.tensor([token]), torch.ones(1, 2, 32), scores)
        return int((annealed == scores).sum())

    lead = " the people of the city said that"
    assert 1 < kept(1.4, lead) < kept(2.0, lead) < kept(2.0, lead + ".") < 200
