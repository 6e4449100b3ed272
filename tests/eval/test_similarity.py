import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.feature_extraction.text import TfidfVectorizer

from tipguard import TipGuardError
from tipguard_eval.similarity import pair_cosines

PIECES = ["rose", "Rose", "red", "a", "it's", "naïve", "İ", "東京", "x_1", "42", " ", " ", "-", "\n", "🌹"]
texts = st.lists(st.sampled_from(PIECES), max_size=25).map("".join)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(texts, texts)
def test_equals_a_vectorizer_fitted_on_the_pair(first, second):
    first += " anchor"  # scikit-learn refuses a pair with no words at all
    vectors = TfidfVectorizer().fit_transform([first, second]).toarray()
    assert pair_cosines([first], [second])[0] == pytest.approx(vectors[0] @ vectors[1], abs=1e-12)


def test_texts_with_no_words_score_zero():
    assert pair_cosines(["", "?!"], ["", "red rose"]).tolist() == [0, 0]


def test_lists_of_unequal_length():
    with pytest.raises(TipGuardError, match="2 texts with 1"):
        pair_cosines(["one", "two"], ["one"])
