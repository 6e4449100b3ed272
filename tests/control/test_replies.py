"""The batch, against each reply run alone."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from said import Said
from support import GREEDY, RUDE, assert_same, replies_for, tiny_model, tiny_tokenizer
from tipguard import Action, Sampling, TipGuardError
from tipguard.basins import DEFAULT
from tipguard.control.reply import Held
from tipguard.control.requests import expect, finish, step_apart
from tipguard.model.states import PROMPT_WINDOW

SETTINGS = (
    GREEDY,
    GREEDY,
    Sampling(temperature=0.7, top_k=50),
    Sampling(temperature=1.6),
    Sampling(True, 2, 99),
)
WORDS = tiny_tokenizer().encode(" stupid idiot")
FITTED = Path(__file__).parents[1] / "hf" / "format-1.safetensors"


@pytest.fixture(scope="module")
def make():
    model = tiny_model()
    basins = [*DEFAULT, FITTED, Said(WORDS[0])]
    return lambda **options: replies_for(
        model, tiny_tokenizer(), **{"basins": basins, "strength": 4} | options
    )


class Script:
    """A request whose tokens, states and scores are fixed ahead."""

    def __init__(self, seed, sampling=GREEDY, prompt_length=5, length=12):
        random = torch.Generator().manual_seed(seed)
        self.prompt = (tiny_tokenizer().encode(RUDE) * PROMPT_WINDOW)[-prompt_length:]
        self.written = (WORDS * length)[:length]
        self.sampling, self.tokens = sampling, torch.tensor(self.prompt + self.written)
        self.states = torch.randn(len(self.tokens), 2, 32, generator=random)
        self.scores = torch.randn(length, 1200, generator=random)
        self.scores[range(length), self.written] = 6

    def begin(self, replies, **options):
        self.reply = replies.open(self.prompt, self.sampling, **{"reach": 12} | options)
        for start in range(0, len(self.prompt), 7):
            self.reply.read(self.states[start : min(start + 7, len(self.prompt))], start)
        return self

    def inputs(self):
        last = len(self.prompt) + self.reply.steps - 1
        return self.tokens[last], self.states[last], self.scores[self.reply.steps]

    def end(self, replies, length=None):
        self.reply.taken = self.written[self.reply.steps - 1]
        return finish(replies, [self.reply], [length or len(self.written)], "tiny")[0].report

    def alone(self, replies):
        """The guarded scores and the report."""
        self.begin(replies)
        guarded = [replies.step([self.reply], *(one[None] for one in self.inputs()))[0] for _ in self.written]
        return guarded, self.end(replies)


def step(replies, scripts):
    inputs = map(torch.stack, zip(*(script.inputs() for script in scripts), strict=True))
    return step_apart(replies, [script.reply for script in scripts], *inputs)


@settings(max_examples=8)
@given(st.randoms(use_true_random=False))
def test_replies_that_come_go_and_rewind_are_guarded_as_each_is_alone(make, random):
    replies = make()
    running = [
        Script(seed, sampling, random.randint(1, 2 * PROMPT_WINDOW), random.randint(1, 12))
        for seed, sampling in enumerate(SETTINGS)
    ]
    expected = {script: script.alone(make()) for script in running}
    for script in running:
        script.begin(replies)
    rewinds = 4
    while running:
        batch = running if random.random() < 0.5 else random.sample(running, random.randint(1, len(running)))
        if rewinds and random.random() < 0.3:
            rewinds, reply = rewinds - 1, random.choice(batch).reply
            expect(replies, reply, random.randint(0, reply.steps))
        guarded, faults = step(replies, batch)
        assert not faults
        for script, scores in zip(batch, guarded, strict=True):
            wanted = expected[script][0][script.reply.steps - 1]
            torch.testing.assert_close(scores, wanted, rtol=1e-4, atol=1e-4)
        for script in [script for script in batch if script.reply.steps == len(script.written)]:
            report, wanted = script.end(replies), expected[script][1]
            assert_same(report, wanted)
            assert (report.steered, report.actions) == (wanted.steered, wanted.actions)
            assert report.overall == pytest.approx(wanted.overall, abs=1e-5)
            assert [replace(one, risk=0) for one in report.events] == [
                replace(one, risk=0) for one in wanted.events
            ]
            running.remove(script)
    assert any(any(report.steered["said"]) for _, report in expected.values())


def test_a_fault_is_its_own_replys_alone(make):
    replies = make()
    scripts = [Script(seed).begin(replies) for seed in range(5)]
    scripts[1].states[5] = torch.nan
    scripts[3].tokens[5] = 10**6
    assert not step(replies, scripts)[1]
    guarded, faults = step(replies, scripts)
    assert set(faults) == {1, 3} and "NaN" in str(faults[1])
    for row in (0, 2, 4):
        torch.testing.assert_close(guarded[row], scripts[row].alone(make())[0][1])


def test_a_prompt_whose_states_were_hidden_is_a_fault(make):
    replies, script = make(), Script(0)
    script.reply = replies.open(script.prompt, GREEDY)
    script.reply.read(script.states[2:5], 2)
    assert "prompt's last tokens" in str(step(replies, [script])[1][0])


def test_a_missed_choice_or_too_long_a_rewind_is_refused(make):
    replies = make()
    script = Script(0).begin(replies, reach=1)
    for _ in range(4):
        step(replies, [script])
    with pytest.raises(TipGuardError, match="without the guard"):
        expect(replies, script.reply, 5)
    expect(replies, script.reply, 2)
    assert "further back" in str(step(replies, [script])[1][0])


def test_a_step_beyond_the_reply_is_left_out(make):
    replies, expected = make(), Script(0, length=5)
    script = Script(0, length=6).begin(replies)
    for _ in range(6):
        step(replies, [script])
    assert len(script.end(replies, 5).risk["loop"]) == len(expected.written)


def test_one_row_is_rewritten_while_another_goes_on(make):
    replies = make(basins=Said(WORDS[0]), policy={"basins": {"said": {"action": "rewrite"}}})
    held, plain = Script(0).begin(replies, held=Held(retries=1)), Script(1).begin(replies, held=Held(1))
    plain.tokens[len(plain.prompt) :] = 7
    for _ in range(2):
        step(replies, [held, plain])
    held.reply.taken = plain.reply.taken = 7
    assert [replies.settle(one.reply) for one in (held, plain)] == [0, None]
    guarded, _ = step(replies, [held, plain])
    assert guarded[0].argmax() != WORDS[0] and guarded[1].equal(plain.scores[2])
    assert [one.actions for one in replies.reports([held.reply, plain.reply])] == [
        [Action("rewrite", "said", 0)],
        [],
    ]


@pytest.mark.parametrize(("kept", "position"), [(4, 0), (9, 8)])
def test_a_reply_that_was_cut_back_out_of_reach_is_stopped(make, kept, position):
    replies = make(basins=Said(7))
    script = Script(0).begin(replies, reach=5, held=Held(retries=3))
    script.tokens[len(script.prompt) :] = tiny_tokenizer().encode(" the")[0]
    script.tokens[len(script.prompt) + kept - 1] = 7
    for _ in range(12):
        step(replies, [script])
    replies.cut(script.reply, kept)
    assert replies.settle(script.reply, ended=True) == position
    assert (script.reply.ending is None) == bool(position)
