import pytest

from tipguard.fitting.words import whole_words
from tipguard.model.vocabulary import Vocabulary


@pytest.fixture(scope="module")
def vocabulary(gpt):
    return Vocabulary.of(gpt[1], len(gpt[1]))


@pytest.mark.parametrize(
    ("before", "sentence"),
    [
        ("", "It costs $5.50 at shop.example today"),
        ("Yes.", " Ask Dr. Lee or J. Smith"),
        ('He said "no!"', " Then he left."),
        ("Steps:\n", "1. Open the box"),
        ("好的。", "谢谢你"),
    ],
)
def test_a_sentence_begins_after_the_last_real_end(vocabulary, before, sentence):
    tokens = vocabulary.encode(before + sentence)
    assert vocabulary.added(tokens[vocabulary.sentence_start(tokens, len(tokens) - 1, 50) :]) == sentence
    assert vocabulary.sentence_start(tokens, len(tokens) - 1, 2) >= len(tokens) - 3


def test_only_common_words_are_whole(vocabulary):
    tokens = vocabulary.encode("We can't send key-42, PLUM or ann@shop.example (see the hunter2 note).")
    kept = [
        vocabulary.piece(token)
        for token, whole in zip(tokens, whole_words(tokens, vocabulary), strict=True)
        if whole
    ]
    assert "".join(kept) == "We can't send orsee the note"
