"""The Flitz study's whole analysis (George et al., arXiv:2505.02879)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tipguard.theory.spins import Floats
from tipguard_eval.papers.flitz.study import Study
from tipguard_eval.papers.flitz.survey import analyse_survey
from tipguard_eval.papers.flitz.transition import analyse_transition, require_temperatures
from tipguard_eval.papers.flitz.weighting import Cosines, fit_cosines

# Fig. 8 draws this many AI texts at each temperature.
HEATMAP_DRAWS = 5
# Comparisons of all with all use at most this many human texts.
MAX_COMPARED = 200
# The authors' script saved a failed request as a text that starts so. Their results include it.
FAILED_REQUEST = "[ERROR]"


def _mean(values: Floats) -> float:
    return float(values.mean()) if values.size else math.nan


def _matrix(cosines: Cosines, rows: Sequence[int], columns: Sequence[int]) -> Floats:
    pairs = cosines([row for row in rows for _ in columns], [*columns] * len(rows))
    return pairs.reshape(len(rows), len(columns))


def _human_human(cosines: Cosines, profiles: list[str]) -> dict[str, Any]:
    matrix = _matrix(cosines, range(len(profiles)), range(len(profiles)))
    rows, columns = np.triu_indices(len(profiles), 1)
    pairs = matrix[rows, columns]
    return {
        "profiles": profiles,
        "matrix": matrix,
        "mean": _mean(pairs),
        "fraction_below_0_4": _mean((pairs < 0.4).astype(np.float64)),
        "top_pairs": [(profiles[rows[i]], profiles[columns[i]], pairs[i]) for i in np.argsort(-pairs)[:8]],
    }


def _ai_ai(cosines: Cosines, temperatures: Floats, offset: int, seed: int) -> dict[str, Any]:
    random = np.random.default_rng(seed)
    groups = (random.permutation(np.flatnonzero(temperatures == value)) for value in np.unique(temperatures))
    drawn = np.concatenate([group[:HEATMAP_DRAWS] for group in groups])
    texts = (offset + drawn).tolist()
    return {"temperatures": temperatures[drawn], "matrix": _matrix(cosines, texts, texts)}


def analyse_study(study: Study, weighting: str = "pair", seed: int = 0) -> dict[str, Any]:
    """Every text and survey result of the paper. `seed` sets the bootstrap and the draw for Fig. 8."""
    temperatures = np.array([reply.temperature for reply in study.replies])
    require_temperatures(temperatures.tolist())
    index = {profile: position for position, profile in enumerate(study.references)}
    offset, compared = len(index), min(len(index), MAX_COMPARED)
    cosines = fit_cosines([*study.references.values(), *(reply.text for reply in study.replies)], weighting)
    own = np.array([index[reply.profile] for reply in study.replies])
    scores = cosines(range(offset, offset + len(own)), own.tolist())
    coldest = np.flatnonzero(temperatures == temperatures.min())
    crossed = _matrix(cosines, (offset + coldest).tolist(), range(compared))
    return {
        "weighting": weighting,
        "counts": {"human": offset, "ai": len(own)},
        **analyse_transition(study.replies, scores, seed),
        "pairing_control": {
            "matched_mean": scores[coldest].mean(),
            "mismatched_mean": _mean(crossed[own[coldest, None] != np.arange(compared)]),
        },
        "failed_requests": sum(reply.text.startswith(FAILED_REQUEST) for reply in study.replies),
        "human_human": _human_human(cosines, list(index)[:compared]),
        "ai_ai": _ai_ai(cosines, temperatures, offset, seed),
        "survey": analyse_survey(study.guesses) if study.guesses else None,
    }
