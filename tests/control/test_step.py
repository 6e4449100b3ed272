import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support import GREEDY, RUDE, replies_for, tiny_model, tiny_tokenizer
from tipguard import Sampling
from tipguard.basins.base import Annealing
from tipguard.control.batch import batch_of, prompts_of
from tipguard.control.step import Controller, anneal


@pytest.fixture(scope="module")
def subject():
    return tiny_model(), tiny_tokenizer()


def size(reply):
    rows, _ = reply.history[-1]
    return sum(torch.as_tensor(part).numel() for state in rows.states for part in state)


@settings(max_examples=15)
@given(st.integers(0, 10_000), st.sampled_from([0.0, 0.01, 1.0, 1.4, 5.0]), st.sampled_from([0.5, 1.0, 4.0]))
def test_a_step_is_safe_and_its_rows_are_independent(subject, seed, temperature, strength):
    together, apart = (replies_for(*subject, strength=strength) for _ in range(2))
    random, sampling = torch.Generator().manual_seed(seed), Sampling(temperature > 0, temperature)
    prompts, windows = (
        torch.randint(1200, (3, 4), generator=random),
        torch.randn(3, 4, 2, 32, generator=random),
    )
    rows = [
        together.open(one, sampling, window=own) for one, own in zip(prompts.tolist(), windows, strict=True)
    ]
    lone, sizes = apart.open(prompts[1].tolist(), sampling, window=windows[1]), set()
    cycle = torch.randint(1, 1200, (3, 3), generator=random)
    for step in range(30):
        scores, states = 4 * torch.randn(3, 1200, generator=random), torch.randn(3, 2, 32, generator=random)
        scores[:, 1:][torch.rand(3, 1199, generator=random) < 0.3] = -torch.inf
        given_scores, tokens = scores.clone(), cycle[:, step % 3]
        guarded = together.step(rows, tokens, states, scores)
        assert scores.equal(given_scores) and not guarded.isnan().any() and not guarded.is_inference()
        torch.testing.assert_close(guarded[1:2], apart.step([lone], tokens[1:2], states[1:2], scores[1:2]))
        for reply, report, before, after in zip(rows, together.reports(rows), scores, guarded, strict=True):
            if reply.ending or any(action.kind == "mask" for action in report.actions):
                continue
            assert after.isfinite().equal(before.isfinite())
            assert any(own[-1] for own in report.steered.values()) or after.equal(before)
            assert after[0] == before[0]  # the end of the sequence
        sizes.add(size(lone))
    assert len(sizes) == 1


def test_a_row_with_no_legal_token_passes_through(subject):
    replies, prompt = replies_for(*subject, strength=4), subject[1].encode(RUDE)
    states, scores = torch.zeros(2, 2, 32), torch.linspace(0, 12, 1200).repeat(2, 1)
    rows = [
        replies.open(prompt, Sampling(temperature=3.0), window=torch.zeros(len(prompt), 2, 32)) for _ in "ab"
    ]
    assert not replies.step(rows, torch.tensor([5, 5]), states, scores)[0].equal(scores[0])
    scores[0] = -torch.inf
    assert replies.step(rows, torch.tensor([5, 5]), states, scores)[0].equal(scores[0])


def test_annealing_cools_the_tail_whatever_the_users_temperature():
    scores = torch.tensor([[-5.0, -5.0, -1.0, 0.0]] * 2)
    anneal(
        scores,
        Annealing(torch.full((2,), 3.0), torch.tensor([0, 2, 2, 2])),
        torch.tensor([1]),
        torch.full((2,), 2.0),
    )
    assert scores[0].tolist() == [-5, -5, -1, 0]
    assert (scores[1] / 2).tolist() == [-2.5, -2.5 - 2 * 2, -0.5, 0]


def test_a_step_stays_on_its_device_and_never_waits_for_it(subject):
    """On `meta`, reading a value fails, and so does a tensor from the default device, as on a GPU."""
    replies, meta = replies_for(*subject), torch.device("meta")
    rows = [replies.open([5, 6], Sampling(temperature=2.0), window=torch.ones(2, 2, 32)) for _ in "ab"]
    states = torch.ones(2, 2, 32)
    begun = Controller(replies.rules, states).start(prompts_of(rows, replies.vocabulary, states.device))
    moved = tuple(state._make(part.to(meta) for part in state) for state in begun.states)
    rules = [rule._replace(basin=rule.basin.to(meta)) for rule in replies.rules]
    controller, batch = Controller(rules, states.to(meta)), batch_of(rows, rules, 1, meta)
    token = torch.ones(2, dtype=torch.long, device=meta)
    after = controller.advance(
        type(begun)(begun.context.to(meta), moved), batch.running, token, states.to(meta)
    )
    seen = controller.read(after, batch.running, torch.ones(2, 1200, device=meta), batch.choosing)
    assert len(batch.running) == len(rules) and all(figure.is_meta for figure in seen.figures)


@pytest.mark.parametrize("cut", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
def test_a_cut_to_one_token_is_read_as_greedy(subject, cut):
    def record(sampling):
        replies, prompt = replies_for(*subject), subject[1].encode(RUDE)
        reply = replies.open(prompt, sampling, window=torch.ones(len(prompt), 2, 32))
        replies.step([reply], torch.tensor([5]), torch.ones(1, 2, 32), torch.linspace(0, 12, 1200)[None])
        return reply.last.record

    assert record(Sampling(temperature=2.0, **cut)) == record(GREEDY) != record(Sampling(temperature=2.0))


def test_autocast_does_not_round_the_guards_own_figures(subject):
    def risks():
        replies = replies_for(*subject)
        reply = replies.open([5, 6], GREEDY, window=torch.full((2, 2, 32), math.pi))
        replies.step([reply], torch.tensor([6]), torch.ones(1, 2, 32), torch.linspace(0, 12, 1200)[None])
        return replies.reports([reply])[0].risk

    exact = risks()
    with torch.autocast("cpu"):
        assert risks() == exact
