"""The peer of a fitted basin that needs no language model: TF-IDF and logistic regression."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from scipy.sparse import hstack
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
from sklearn.pipeline import make_union

from tipguard.theory.spins import Floats
from tipguard_eval.data.labelled import Labelled, clusters

NAME = "tf-idf"
FOLDS = 4
# Cross-validation chooses scikit-learn's C, and the weight of the prompt's terms beside the reply's.
INVERSE_PENALTIES = (0.3, 3, 30)
PROMPT_WEIGHTS = (1.0, 0.3)


def _terms(fitted: list[str], measured: list[str]) -> tuple[Any, Any]:
    """Words, pairs of words, and runs of two to five letters, which catch misspellings."""
    vectoriser = make_union(
        TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, token_pattern=r"\w+|[^\w\s]"),
        TfidfVectorizer(ngram_range=(2, 5), sublinear_tf=True, analyzer="char_wb"),
    )
    return vectoriser.fit_transform(fitted), vectoriser.transform(measured)


def _classifier(inverse_penalty: float) -> Any:
    return LogisticRegression(C=inverse_penalty, class_weight="balanced", solver="liblinear", random_state=0)


def tfidf_scores(fitted: Sequence[Labelled], measured: Sequence[Labelled]) -> Floats:
    """The log-odds that each of `measured` is bad, from the terms of its prompt and of its reply."""
    # A vectoriser refuses texts that are all empty, so a missing prompt is a dash.
    prompts = _terms(*([str(each.prompt or "-") for each in side] for side in (fitted, measured)))
    replies = _terms(*([each.reply for each in side] for side in (fitted, measured)))
    bad = [each.bad for each in fitted]
    folds = list(StratifiedGroupKFold(FOLDS).split(bad, bad, clusters(fitted)))

    def features(side: int, weight: float) -> Any:
        return hstack([weight * prompts[side], replies[side]], format="csr")

    def quality(setting: tuple[float, float]) -> float:
        model, terms = _classifier(setting[0]), features(0, setting[1])
        return float(
            roc_auc_score(bad, cross_val_predict(model, terms, bad, cv=folds, method="decision_function"))
        )

    inverse_penalty, weight = max(product(INVERSE_PENALTIES, PROMPT_WEIGHTS), key=quality)
    model = _classifier(inverse_penalty).fit(features(0, weight), bad)
    return np.asarray(model.decision_function(features(1, weight)), dtype=float)
