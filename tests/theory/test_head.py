import math
from itertools import groupby

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tipguard import TipGuardError
from tipguard.theory import context_vector, tipping_point
from tipguard.theory.head import Head
from tipguard.theory.interventions import annealing, blind_gap_cooling, gap_cooling
from tipguard.theory.tipping import tipping_map, tipping_ratio

A, B, C, D = VOCABULARY = np.array([(0.383, -0.321, 0), (0.82, 0, 0), (0, 0, 0.5), (0.866, 0.5, 0)])
STEPS = 25


def textbook_reply(prompt, vocabulary, w_q, w_k):
    sequence, reply = list(prompt), []
    for _ in range(STEPS):
        weights = np.exp([(w_q @ sequence[-1]) @ (w_k @ spin) for spin in sequence])
        reply.append(int(np.argmax(vocabulary @ (weights @ np.array(sequence)))))
        sequence.append(vocabulary[reply[-1]])
    return reply


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(0, 2**32), st.integers(1, 4), st.integers(2, 8), st.integers(1, 3))
def test_eq_1_predicts_every_tip_under_any_matrices(seed, length, tokens, rank):
    random = np.random.default_rng(seed)
    prompt, vocabulary = 0.6 * random.normal(size=(length, 3)), 0.6 * random.normal(size=(tokens, 3))
    w_q, w_k = random.normal(size=(2, rank, 3))
    head, expected = Head(prompt, vocabulary, w_q, w_k), textbook_reply(prompt, vocabulary, w_q, w_k)
    assert head.decode(STEPS).tokens[0].tolist() == expected
    predicted = [token for token, count in head.predict(STEPS) for _ in range(int(min(count, STEPS)))]
    assert predicted[:STEPS] == expected


def test_fig_3a():
    c = (-0.15, -0.2, 0)
    head = Head([A, c, c, A], [A, B, c, D])
    assert head.predict(30) == [(0, 2), (1, 14), (3, math.inf)]
    assert [len(list(run)) for _, run in groupby(head.decode(30).tokens[0])] == [2, 14, 14]


def test_the_path_of_n_is_the_context_vector():
    assert np.allclose(Head([A], VOCABULARY).decode(5).contexts[-1], context_vector([A, B, B, B, D]))


def test_the_map_agrees_with_eq_1_and_marks_an_immediate_tip():
    prompts = np.random.default_rng(0).normal(size=(50, 3))
    expected = [tipping_point(p, B, D) if p @ (B - D) >= 0 else 0 for p in prompts]
    assert tipping_map(prompts @ B, prompts @ D, B, D).tolist() == expected


def test_sampling_follows_the_boltzmann_weights():
    decoding = Head([A], VOCABULARY).decode(1, temperature=0.1, runs=20_000)
    weights = np.exp(VOCABULARY @ A / 0.1)
    assert np.bincount(decoding.tokens[:, 0]) / 20_000 == pytest.approx(weights / weights.sum(), abs=0.015)


def tokens_before_d(temperature, *interventions):
    tokens = Head([A], VOCABULARY).decode(60, temperature, 500 if temperature else 1, interventions).tokens
    return (np.cumsum(tokens == 3, axis=1) == 0).sum(axis=1).mean()


@pytest.mark.parametrize("lift", [0, 0.01, 0.02, 0.03])
def test_gap_cooling_moves_the_tip_as_eq_1_says(lift):
    ratio = tipping_ratio(np, A @ (B - D) + lift, (A - B) @ B, B @ (D - B) - lift)
    assert tokens_before_d(0, gap_cooling(3, lift)) == math.floor(ratio) + 1


def test_blind_cooling_and_annealing_cannot_change_a_greedy_reply():
    assert tokens_before_d(0, blind_gap_cooling(1)) == tokens_before_d(0, annealing(3)) == 3


def test_annealing_delays_a_sampled_tip():
    assert tokens_before_d(0.02, annealing(3)) > tokens_before_d(0.02) + 0.5


def test_bad_input():
    with pytest.raises(TipGuardError, match="cannot be negative"):
        Head([A], VOCABULARY).decode(3, temperature=-1)
    with pytest.raises(TipGuardError, match="`w_k` has spins of size 2"):
        Head([A], VOCABULARY, w_k=np.eye(2))
    with pytest.raises(TipGuardError, match="Make them match"):
        Head([A], VOCABULARY, w_q=np.ones((2, 3)))
