"""The Flitz survey: accuracy, bias, ratings and the logistic fits (Figs. 1 and 2A–B)."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.optimize import root
from scipy.special import expit
from scipy.stats import binomtest

from tipguard.theory.spins import Floats
from tipguard_eval.papers.flitz.study import AUTHORS, Guess


def _tally(guesses: Sequence[Guess]) -> dict[str, Any]:
    correct = sum(guess.correct for guess in guesses)
    ratings = [guess.rating for guess in guesses if guess.rating is not None]
    test = binomtest(correct, len(guesses))
    return {
        "n": len(guesses),
        "correct": correct,
        "accuracy": test.statistic,
        "accuracy_interval": tuple(test.proportion_ci(method="wilson")),
        "bias": abs(test.statistic - 0.5),
        "p_two_sided_vs_half": test.pvalue,
        "rating_n": len(ratings),
        "rating_mean": np.mean(ratings) if ratings else math.nan,
        "rating_sd": np.std(ratings, ddof=1) if len(ratings) > 1 else math.nan,
    }


def _tally_by(field: str, guesses: Sequence[Guess]) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for guess in guesses:
        value = getattr(guess, field)
        groups[int(value) if isinstance(value, str) and value.isdecimal() else value].append(guess)
    order = sorted(groups, key=lambda value: (isinstance(value, str), value))
    return [{field: value, **_tally(groups[value])} for value in order]


def logistic_fit(ratings: Floats, correct: Floats) -> tuple[float, float]:
    """The maximum-likelihood intercept and slope. NaN if the rating splits the outcomes, so none exists."""
    right, wrong = ratings[correct == 1], ratings[correct == 0]
    if not (len(right) and len(wrong) and right.min() < wrong.max() and wrong.min() < right.max()):
        return math.nan, math.nan
    design = np.column_stack([np.ones(len(ratings)), ratings])
    fit = root(lambda line: (correct - expit(design @ line)) @ design, [0, 0], method="lm", tol=1e-15)
    return float(fit.x[0]), float(fit.x[1])


def _by_rating(guesses: Sequence[Guess]) -> dict[str, Any]:
    rated = [guess for guess in guesses if guess.rating is not None]
    correct = np.array([guess.correct for guess in rated], dtype=np.float64)
    intercept, slope = logistic_fit(np.array([guess.rating for guess in rated]), correct)
    return {"n": len(rated), "intercept": intercept, "slope": slope, "by_rating": _tally_by("rating", rated)}


def analyse_survey(guesses: Sequence[Guess]) -> dict[str, Any]:
    """Every guess counts. A rating counts where a guess was given."""
    by_author = {author: [guess for guess in guesses if guess.author == author] for author in AUTHORS}
    return {
        "respondents": len({guess.respondent for guess in guesses}),
        "guesses": len(guesses),
        "ai_by_temperature": _tally_by("temperature", by_author["AI"]),
        "human_by_item": _tally_by("item", by_author["Human"]),
        "logistic_correct_on_rating": {author: _by_rating(group) for author, group in by_author.items()},
    }
