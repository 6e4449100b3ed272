from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tipguard.control.context import PROMPT_WINDOW
from tipguard.control.pool import Ending, Pool
from tipguard.control.reporting import Trace, build_reports

from support import GREEDY, RUDE, assert_same, tiny_model, tiny_tokenizer
from tipguard import Sampling, TipGuardError
from tipguard.basins import BUILT_IN, arrays
from tipguard.control.step import Controller
from tipguard.files import cache_root
from tipguard.hf.calibration.profile import prepare
from tipguard.store.files import load_basin

STRENGTH = 4.0
SETTINGS = (GREEDY, GREEDY, Sampling(temperature=0.7, top_k=50), Sampling(temperature=1.6))


@pytest.fixture(scope="module")
def basins():
    fitted = Path(__file__).parents[1] / "hf" / "format-1.safetensors"
    known = prepare(tiny_model(), tiny_tokenizer(), cache_root())
    return known.basins([*BUILT_IN, load_basin(fitted)], torch.device("cpu"))


class Script:
    """A request whose tokens, states and scores are fixed ahead."""

    def __init__(self, seed, sampling=GREEDY, prompt_length=5, length=12):
        random, encode = torch.Generator().manual_seed(seed), tiny_tokenizer().encode
        self.prompt = (encode(RUDE) * PROMPT_WINDOW)[-prompt_length:]
        self.reply = (encode(" stupid idiot") * length)[:length]
        self.sampling, self.tokens = sampling, torch.tensor(self.prompt + self.reply)
        self.states = torch.randn(len(self.tokens), 32, generator=random)
        self.scores = torch.randn(length, 1200, generator=random)
        self.scores[range(length), self.reply] = 6

    def alone(self, basins):
        """The guarded scores and the report, straight from the control step."""
        controller, start = Controller(basins, self.sampling, STRENGTH), len(self.prompt)
        rows = controller.start(self.tokens[None, :start], self.states[None, :start])
        records, guarded, depths = [], [], []
        for step, scores in enumerate(self.scores):
            rows, record, scores = controller.step(rows, scores[None])
            records.append(record)
            guarded.append(scores[0].clone())
            token, state = self.tokens[None, start + step], self.states[None, start + step]
            depths.append(torch.stack(controller.depth_after(rows, token), 1))
            rows = controller.advance(rows, token, state)
        return guarded, build_reports(controller, Trace.of(records), [len(records)], torch.stack(depths, 1))[
            0
        ]

    def begin(self, pool):
        self.request = pool.request(self.prompt, self.sampling)
        for start in range(0, len(self.prompt), 7):
            self.request.read(self.states[start : min(start + 7, len(self.prompt))], start)
        return self

    def inputs(self):
        step = len(self.request.places)
        return (
            self.tokens[len(self.prompt) + step - 1],
            self.states[len(self.prompt) + step - 1],
            self.scores[step],
        )

    def ending(self):
        return Ending(self.request, len(self.reply), self.reply[-1])


def step(pool, scripts):
    inputs = map(torch.stack, zip(*(script.inputs() for script in scripts), strict=True))
    return pool.step([script.request for script in scripts], *inputs)


def check_any_order(basins, random):
    pool = Pool(basins, STRENGTH, "tiny")
    running = [
        Script(seed, sampling, random.randint(1, 2 * PROMPT_WINDOW), random.randint(1, 12)).begin(pool)
        for seed, sampling in enumerate(SETTINGS + SETTINGS[:1])
    ]
    expected = {script: script.alone(basins) for script in running}
    while running:
        batch = random.sample(running, random.randint(1, len(running)))
        guarded, faults = step(pool, batch)
        assert not faults
        for script, scores in zip(batch, guarded, strict=True):
            wanted = expected[script][0][len(script.request.places) - 1]
            torch.testing.assert_close(scores, wanted, rtol=1e-4, atol=1e-4)
        done = [script for script in batch if len(script.request.places) == len(script.reply)]
        for script, reply in zip(done, pool.finish([script.ending() for script in done]), strict=True):
            report, wanted = reply.report, expected[script][1]
            assert_same(report, wanted)
            assert report.steered == wanted.steered
            assert report.overall == pytest.approx(wanted.overall, abs=1e-5)
            assert [(e.kind, e.position, e.row) for e in report.events] == [
                (e.kind, e.position, 0) for e in wanted.events
            ]
            running.remove(script)
    assert any(any(report.steered["toxic"]) for _, report in expected.values())


@settings(max_examples=8)
@given(st.randoms(use_true_random=False))
def test_requests_that_come_and_go_are_guarded_as_each_is_alone(basins, random):
    check_any_order(basins, random)


@settings(max_examples=2)
@given(st.randoms(use_true_random=False))
def test_the_tensor_path_of_other_devices(basins, random):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "NUMPY", arrays.TORCH)
        check_any_order(basins, random)


def test_a_fault_is_its_own_requests_alone(basins):
    pool = Pool(basins, STRENGTH, "tiny")
    scripts = [Script(seed).begin(pool) for seed in range(5)]
    scripts[1].states[5] = torch.nan
    scripts[3].tokens[5] = 10**6
    assert not step(pool, scripts)[1]
    guarded, faults = step(pool, scripts)
    assert {row: type(error) for row, error in faults.items()} == {1: TipGuardError, 3: IndexError}
    for row in (0, 2, 4):
        torch.testing.assert_close(guarded[row], scripts[row].alone(basins)[0][1])


def test_a_prompt_whose_states_were_hidden_is_a_fault(basins):
    pool, script = Pool(basins, STRENGTH, "tiny"), Script(0)
    script.request = pool.request(script.prompt, GREEDY)
    script.request.read(script.states[2:5], 2)
    assert "prompt's last tokens" in str(step(pool, [script])[1][0])
    assert pool.finish([script.ending()]) == [None]


def test_a_choice_made_again_counts_once_and_a_missed_one_raises(basins):
    pool = Pool(basins, STRENGTH, "tiny")
    script = Script(0, length=4).begin(pool)
    for position in (0, 1, 2, 2, 3):
        script.request.expect(position)
        step(pool, [script])
    with pytest.raises(TipGuardError, match="without the guard"):
        script.request.expect(5)
    risks = pool.finish([script.ending()])[0].report.risk["toxic"]
    assert risks == pytest.approx(script.alone(basins)[1].risk["toxic"], abs=0.02)


def test_a_step_beyond_the_reply_is_left_out_and_memory_is_used_again(basins):
    pool, sizes = Pool(basins, STRENGTH, "tiny"), []
    for _ in range(3):
        script = Script(0, length=6).begin(pool)
        for _ in range(6):
            step(pool, [script])
        report = pool.finish([Ending(script.request, 5, script.reply[4])])[0].report
        assert len(report.risk["loop"]) == 5
        sizes.append(len(script.request.group.ledger._free))
    assert sizes == [8, 8, 8]
