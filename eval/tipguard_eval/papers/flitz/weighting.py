"""Four readings of the Flitz paper's TF-IDF cosine."""

from collections.abc import Callable, Sequence

import numpy as np

from tipguard.errors import TipGuardError
from tipguard.theory.spins import Floats
from tipguard_eval.similarity import pair_cosines, words

# Takes two equally long lists of indices into the texts, and returns each pair's cosine.
type Cosines = Callable[[Sequence[int], Sequence[int]], Floats]

# A word's weight from its count and from ln((1 + N)/(1 + df)) over all N texts.
CORPUS_WEIGHTS: dict[str, Callable[[Floats, Floats], Floats]] = {
    "eq2": lambda count, rarity: (1 + np.log(count)) * rarity + 1,
    "sublinear": lambda count, rarity: (1 + np.log(count)) * (rarity + 1),
    "corpus": lambda count, rarity: count * (rarity + 1),
}


def fit_cosines(texts: Sequence[str], weighting: str = "pair") -> Cosines:
    """Cosines among `texts`. The weighting "pair" is what the authors ran, and "eq2" what they printed."""
    if weighting == "pair":
        return lambda first, second: pair_cosines([texts[i] for i in first], [texts[i] for i in second])
    from sklearn.feature_extraction.text import CountVectorizer
    from sklearn.preprocessing import normalize

    if not any(map(words, texts)):
        raise TipGuardError("No text holds a word of two or more letters, so there is nothing to compare.")
    vectors = CountVectorizer(analyzer=words, dtype=np.float64).fit_transform(texts)
    rarity = np.log((1 + len(texts)) / (1 + np.bincount(vectors.indices)))
    vectors.data = CORPUS_WEIGHTS[weighting](vectors.data, rarity[vectors.indices])
    vectors = normalize(vectors)
    return lambda first, second: np.asarray(vectors[first].multiply(vectors[second]).sum(axis=1)).ravel()
