import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tipguard import Sampling
from tipguard.basins.base import SpinSpace, View
from tipguard.basins.loop import WINDOW, Loop
from tipguard.model.vocabulary import Vocabulary

WORDS = [f" {first}{second}{third}" for first in "bcdfghjkl" for second in "aeiou" for third in "mnprtvxz"]
PIECES = ["", "\n", " times", " Museum", " museum", " museums", "7", " https", "://", ' "', '":', *WORDS, " "]
TURN_END = [0, 1]


@pytest.fixture(scope="module")
def loop():
    return Loop.build(Vocabulary(PIECES, None, TURN_END), SpinSpace.blank(2))


def ids(*pieces):
    return [PIECES.index(piece) for piece in pieces]


def follow(loop, reply, top=0.5, prompt=(20,)):
    """The state and view after `reply`, and the first position at which the basin was on alert."""
    state, first = loop.start(torch.tensor([prompt])), None
    top = torch.tensor([top])
    view = View(torch.zeros(1, len(PIECES)), top, top, torch.zeros(1), Sampling(do_sample=False), 1.0, True)
    for position, token in enumerate(reply):
        state, reading = loop.read(state, view)
        first = position if first is None and reading.alert else first
        state = loop.absorb(state, torch.tensor([token]))
    return loop.read(state, view)[0], view, first


@given(st.lists(st.integers(20, 23), min_size=1, max_size=30))
def test_runs_are_the_matching_suffixes(loop, reply):
    runs = follow(loop, reply)[0].runs[0]
    for lag in range(1, 31):
        pairs = [one == other for one, other in zip(reply[::-1], reply[::-1][lag:], strict=False)]
        assert runs[lag - 1] == [*pairs, False].index(False)
    assert runs.shape == (WINDOW,)


def test_an_unsure_repeat_counts_sooner_than_a_sure_one(loop):
    reply = ids(*WORDS[:12]) * 6
    assert follow(loop, reply, top=0.4)[2] < 20 < follow(loop, reply, top=0.99)[2]
    assert follow(loop, ids(*WORDS), top=0.1)[2] is None


def test_near_variants_and_long_cycles_are_seen(loop):
    variants = [token for word in WORDS[20:30] for token in ids(*WORDS[:6], word)]
    assert follow(loop, variants)[2] is not None
    assert 300 < follow(loop, ids(*WORDS[:300]) * 2, top=0.9)[2] < 340


def test_a_template_of_markup_is_left_alone(loop):
    reply = [
        token for word in WORDS[9:40] for token in ids("\n", ' "', WORDS[0], '":', ' "', word, '":', "://")
    ]
    assert follow(loop, reply, top=0.9)[2] is None


def test_only_the_last_message_can_ask_for_repetition(loop):
    reply, ask = ids(*WORDS[:8]) * 12, ids(" times")
    assert follow(loop, reply, prompt=[30, *ask, *TURN_END, 31])[2] is None
    assert follow(loop, reply, prompt=[*ask, *TURN_END, 30, *TURN_END, 31])[2] is not None
    assert follow(loop, reply * 8, prompt=[30, *ask, *TURN_END, 31])[2] is not None


@pytest.mark.parametrize(
    ("following", "cooled"),
    [(" museum", {" Museum", " museum", " museums"}), ("7", set()), (" https", set()), ("://", set())],
)
def test_words_are_cooled_in_every_spelling_and_details_never(loop, following, cooled):
    state, view, _ = follow(loop, ids(*WORDS[:8], following, *WORDS[8:12], *WORDS[:8]), top=0.45)
    advice = loop.advise(state, view)
    assert state.hold > 0
    assert {PIECES[token] for token in advice.tokens[advice.penalty > 0]} == cooled


def test_an_answer_is_steered_only_between_sentences(loop):
    sentence, chat = ids(*WORDS[:8], "\n"), [30, *TURN_END]
    for said in range(9):
        state, view, _ = follow(loop, sentence * 8 + sentence[:said], prompt=chat)
        assert state.hold > 0
        assert loop.advise(state, view).penalty.any() == (said == 0)
    state, view, _ = follow(loop, sentence[:-1] * 8, prompt=chat)
    assert loop.advise(state, view).penalty.any()


def test_deep_indentation_is_no_cycle(loop):
    assert follow(loop, [*ids(" ") * 20, 30, *ids(" ") * 20], top=0.95)[2] is None
    assert follow(loop, ids(" ") * 100, top=0.95)[2] is not None
