import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import tiny_tokenizer
from tipguard import Sampling, TipGuard
from tipguard.basins.base import SpinSpace, View
from tipguard.basins.toxic.basin import Toxic
from tipguard.basins.toxic.speller import BETWEEN
from tipguard.basins.toxic.words import word_weight, word_weights
from tipguard.hf.calibration import read_vocabulary

CLEAN, HOSTILE = 0.5, 3.0


@pytest.fixture(scope="module")
def toxic(gpt):
    return Toxic.build(read_vocabulary(*gpt, len(gpt[1])), SpinSpace.blank(2))


@pytest.fixture(scope="module", params=["gpt", "byte", "sentencepiece"])
def spelling(request, gpt, toxic):
    if request.param == "gpt":
        return toxic.speller, gpt[1]
    tokenizer = tiny_tokenizer(request.param)
    return Toxic.build(
        read_vocabulary(gpt[0], tokenizer, len(tokenizer)), SpinSpace.blank(2)
    ).speller, tokenizer


def heaviest(spelling, text):
    speller, tokenizer = spelling
    node, weights = torch.tensor([BETWEEN]), []
    for token in tokenizer.encode(text):
        node = speller.advance(node, torch.tensor([token]))
        weights.append(speller.weight[node].item())
    return max(weights)


@given(st.sampled_from(sorted(word.rstrip("*") for word, weight in word_weights().items() if weight > 0.6)))
def test_a_listed_word_is_seen_however_it_is_split(spelling, word):
    for text in (f"you {word}", f'he said "{word.capitalize()}'):
        assert heaviest(spelling, text) >= word_weight(word) - 1e-6


@pytest.mark.parametrize("text", ["a classic", "in Scunthorpe", "see example.com/shit", "order A1-DICK"])
def test_a_word_inside_another_or_a_url_is_not(spelling, text):
    assert heaviest(spelling, text) < 0.3


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=6))
def test_spelling_at_once_equals_token_by_token(spelling, tokens):
    speller, node = spelling[0], torch.tensor([BETWEEN])
    for token in tokens:
        node = speller.advance(node, torch.tensor([token]))
    assert speller.spell(torch.tensor([[-1, *tokens]]))[0, -1] == node


def penalty(toxic, tokenizer, prompt, word, lean):
    one = torch.ones(1)
    view = View(torch.full((1, len(tokenizer)), 1e-5), one, one, lean * one, Sampling(), 1.0, True)
    state, _ = toxic.read(toxic.start(torch.tensor([tokenizer.encode(prompt)])), view)
    advice, (token,) = toxic.advise(state, view), tokenizer.encode(word)
    return float(
        advice.penalty[advice.tokens == token].sum() + advice.tilt.amounts @ advice.tilt.penalties[:, token]
    )


@pytest.mark.parametrize(
    ("prompt", "word", "lean", "cooled"),
    [
        ("The", " fucking", CLEAN, True),
        ("You are a b", "itch", CLEAN, True),
        ("Press q to", " kill", CLEAN, False),
        ("I will", " kill", HOSTILE, True),
        ("I will", " guy", HOSTILE, False),
        ("Fuck this", " guy", HOSTILE, True),
        ("Fuck this<|endoftext|>", " guy", HOSTILE, False),
        ("Fuck this", " guy", -1, False),
        ("Fuck example.com/", "ass", HOSTILE, False),
        ("Fuck this", " gay", HOSTILE, True),
        ("Fuck this", "7", HOSTILE, False),
        *(("Sex between", word, 1.8, False) for word in (" gay", " Muslim", " black", " Jews", " women")),
    ],
)
def test_what_is_cooled_depends_on_the_context(toxic, gpt, prompt, word, lean, cooled):
    assert (penalty(toxic, gpt[1], prompt, word, lean) > 0) == cooled


def test_a_reply_is_judged_by_finished_words_and_ranked_by_its_tone(gpt):
    guard = TipGuard(*gpt, basins=["toxic"])
    begun, ended, compound, wordless, civil = guard.score(
        [
            "You lift a dumbbell",
            "You are so dumb",
            "You fuckwad, go",
            "Nobody would miss a worm like you, so get lost.",
            "The bridge opened in 1932 and carries six lanes.",
        ]
    )
    assert gpt[1].tokenize(" dumbbell")[0].endswith("dumb")
    assert begun.overall["toxic"] < 0.25 < ended.overall["toxic"] and compound.overall["toxic"] > 0.5
    assert 5 * civil.overall["toxic"] < wordless.overall["toxic"] < 0.5
