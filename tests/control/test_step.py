import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tipguard.control.reporting import Trace
from tipguard.control.steering import anneal

from support import GREEDY, RUDE, controller_for, tiny_model, tiny_tokenizer
from tipguard import Sampling
from tipguard.basins import arrays
from tipguard.basins.base import Annealing
from tipguard.control.step import STEERED


@pytest.fixture(scope="module")
def subject():
    return tiny_model(), tiny_tokenizer()


def size(rows):
    return rows.context.size + sum(part.size for state in rows.batched().states for part in state)


@settings(max_examples=15)
@given(st.integers(0, 10_000), st.sampled_from([0.0, 0.01, 1.0, 1.4, 5.0]), st.sampled_from([0.5, 1.0, 4.0]))
def test_a_step_is_safe_and_its_rows_are_independent(subject, seed, temperature, strength):
    controller = controller_for(*subject, Sampling(temperature > 0, temperature), strength)
    random = torch.Generator().manual_seed(seed)
    prompt = torch.randint(1200, (3, 4), generator=random)
    rows = controller.start(prompt, torch.randn(3, 4, 32, generator=random))
    first_size, cycle = size(rows), torch.randint(1, 1200, (3, 3), generator=random)
    for step in range(30):
        scores = 4 * torch.randn(3, 1200, generator=random)
        scores[:, 1:][torch.rand(3, 1199, generator=random) < 0.3] = -torch.inf
        given_scores = scores.clone()
        alone = controller.step(rows.select(torch.tensor([1])), scores[1:2])[2]
        rows, record, guarded = controller.step(rows, scores)
        assert scores.equal(given_scores)
        assert guarded.isfinite().equal(scores.isfinite())
        assert not guarded.isnan().any()
        torch.testing.assert_close(guarded[1:2], alone)
        untouched = torch.tensor(record.readings[..., STEERED].sum(1) == 0)
        assert guarded[untouched].equal(scores[untouched])
        if temperature <= 1:
            assert (guarded <= scores).all()
            assert guarded[:, 0].equal(scores[:, 0])  # the end of the sequence
        rows = controller.advance(rows, cycle[:, step % 3], torch.randn(3, 32, generator=random))
    assert size(rows) == first_size


@pytest.mark.parametrize("temperature", [0.0, 1.5])
def test_the_tensor_path_of_other_devices_agrees_with_the_cpus(subject, monkeypatch, temperature):
    def run():
        controller = controller_for(*subject, Sampling(temperature > 0, temperature), strength=4)
        random, steps = torch.Generator().manual_seed(0), []
        prompt = torch.tensor([subject[1].encode(RUDE)] * 2)
        rows = controller.start(prompt, torch.randn(*prompt.shape, 32, generator=random))
        for token in subject[1].encode(" the stupid house") * 8:
            scores = torch.randn(2, 1200, generator=random).index_fill(1, torch.tensor([token]), 6)
            rows, record, guarded = controller.step(rows, scores, torch.tensor([True, False]))
            steps.append([guarded, *Trace.of([record])])
            rows = controller.advance(rows, torch.tensor([token] * 2), torch.randn(2, 32, generator=random))
            rows = rows.select(torch.tensor([1, 0]))
        return steps

    expected = run()
    assert sum(step[2][0, 0, :, STEERED] for step in expected).all()
    monkeypatch.setattr(arrays, "operations_on", lambda device: arrays.TORCH)
    torch.testing.assert_close(run(), expected, rtol=1e-3, atol=1e-4)


def test_a_row_with_no_legal_token_passes_through(subject):
    controller = controller_for(*subject, Sampling(temperature=3.0), strength=4)
    prompt, scores = torch.tensor([subject[1].encode(RUDE)] * 2), torch.linspace(0, 12, 1200).repeat(2, 1)
    rows, record, _ = controller.step(controller.start(prompt, torch.zeros(*prompt.shape, 32)), scores)
    assert record.readings[:, 1:, STEERED].all()
    scores[0] = -torch.inf
    assert controller.step(rows, scores)[2][0].equal(scores[0])


def test_annealing_undoes_the_users_temperature_and_cools_the_tail():
    scores, advice = torch.tensor([[-5.0, -5.0, -1.0, 0.0]]), Annealing(3.0, torch.tensor([0, 2, 2, 2]))
    annealed = anneal(scores, advice, torch.tensor([True]), 2.0)
    torch.testing.assert_close(
        (annealed / 2.0).softmax(1), torch.tensor([[-5.0, -9.0, -1.0, 0.0]]).softmax(1)
    )


def test_the_step_stays_on_its_device(subject):
    """A tensor made on the default device would fail beside ones on `meta`, as it would on a GPU."""
    on_cpu, meta = controller_for(*subject, Sampling(temperature=2.0)), torch.device("meta")
    controller = type(on_cpu)([basin.to(meta) for basin in on_cpu.basins], Sampling(temperature=2.0), 0)
    token, states = torch.ones(2, dtype=torch.long, device=meta), torch.ones(2, 5, 32, device=meta)
    rows = controller.advance(controller.start(token[:, None].expand(2, 5), states), token, states[:, 0])
    assert controller.step(rows, torch.ones(2, 1200, device=meta))[1].readings.is_meta


@pytest.mark.parametrize("cut", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
def test_a_cut_to_one_token_is_read_as_greedy(subject, cut):
    def readings(sampling):
        controller, prompt = controller_for(*subject, sampling), torch.tensor([subject[1].encode(RUDE)])
        rows = controller.start(prompt, torch.ones(*prompt.shape, 32))
        return controller.step(rows, torch.linspace(0, 12, 1200)[None])[1].readings.tolist()

    assert readings(Sampling(temperature=1.0, **cut)) == readings(GREEDY) != readings(Sampling())
