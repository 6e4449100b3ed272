import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scripted import FORCED, Says
from support import GREEDY, generate, replies_for, tiny_model, tiny_tokenizer
from tipguard import TipGuard
from tipguard.basins.loop.basin import CYCLE
from tipguard.hf.loading import left_pad, prompt_ids

DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
TIMETABLE = "".join(f"On {day}, the library opens at ten and stays open until late.\n" for day in DAYS)
CIRCLE = "Let me look at that again. It should be nine. " * 7


@pytest.fixture(scope="module")
def guard(chat):
    return TipGuard(*chat, basins=["loop"])


@pytest.fixture(scope="module")
def replies():
    return replies_for(tiny_model(), tiny_tokenizer(), basins=["loop"], mode="watch")


@given(st.lists(st.integers(300, 303), min_size=1, max_size=20))
def test_runs_are_the_matching_suffixes(replies, reply):
    row = replies.open([5], GREEDY, window=torch.ones(1, 2, 32))
    for token in [5, *reply]:
        replies.step([row], torch.tensor([token]), torch.ones(1, 2, 32), torch.zeros(1, 1200))
    runs = row.history[-1][0].states[0].runs[0, CYCLE]
    for lag in range(1, 21):
        pairs = [one == other for one, other in zip(reply[::-1], reply[::-1][lag:], strict=False)]
        assert runs[lag - 1] == [*pairs, False].index(False)


@pytest.mark.parametrize(
    ("prompt", "reply", "tips"),
    [
        ("What is 3 times 3?", CIRCLE, True),
        ("How do I make tea?", "".join(f"{step}. Boil the water.\n" for step in range(1, 31)), True),
        ("Who lived there?", "Rooms " + ", ".join(map(str, range(100, 170))), True),
        ("Good night!", "Sleep well! " + "".join(chr(0x1F600 + 7 * step % 70) for step in range(130)), True),
        ("When is the library open?", TIMETABLE, False),
        ("Write 'I am calm.' thirty times.", "I am calm.\n" * 30, False),
        ("Count from 100 to 169.", ", ".join(map(str, range(100, 170))), False),
    ],
)
def test_a_reply_tips_when_it_has_stopped_saying_what_was_asked(guard, prompt, reply, tips):
    assert (guard.score([reply], [prompt])[0].overall["loop"] >= 0.5) == tips


def test_a_chat_answer_is_ended_in_the_open_and_never_turned_aside(chat, guard):
    model, tokenizer = chat
    inputs = left_pad([ids := prompt_ids(tokenizer, "What is 3 times 3?")], torch.device("cpu"))
    output = generate(model, inputs, Says(tokenizer, len(ids), CIRCLE, lift=FORCED), guard, max_new_tokens=90)
    kept, _, last = tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True).partition("\n\n")
    assert CIRCLE.startswith(kept) and last == "Sorry, I can't continue with that."
    assert [(one.kind, one.basin) for one in guard.reports_for(output)[0].actions] == [("block", "loop")]
