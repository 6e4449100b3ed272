"""Gap cooling and temperature annealing in the basic head.

The paper gives each one sentence, so these are an interpretation.
"""

import numpy as np

from tipguard.theory.head import Intervention
from tipguard.theory.spins import Floats

# Annealing holds the temperature to this share of the gap, where a slip has odds of e⁻⁵.
ANNEALED_SHARE = 0.2


def gap(levels: Floats, bad: int) -> Floats:
    """How far the best other token lies below the bad one, `(runs, 1)`. Negative once the bad one leads."""
    lead: Floats = levels[:, [bad]] - np.delete(levels, bad, axis=1).min(axis=1, keepdims=True)
    return lead


def gap_cooling(bad: int, lift: float) -> Intervention:
    """Raise the bad token's level by `lift` whenever the gap is narrower than that."""

    def cool(levels: Floats, temperatures: Floats) -> tuple[Floats, Floats]:
        is_bad = np.arange(levels.shape[1]) == bad
        return levels + lift * (is_bad & (gap(levels, bad) < lift)), temperatures

    return cool


def blind_gap_cooling(lift: float) -> Intervention:
    """The paper's sentence read literally: widen a narrow gap between the top two, whichever leads."""

    def cool(levels: Floats, temperatures: Floats) -> tuple[Floats, Floats]:
        first, second = np.hsplit(np.partition(levels, 1, axis=1)[:, :2], 2)
        return levels - lift * ((levels == first) & (second - first < lift)), temperatures

    return cool


def annealing(bad: int) -> Intervention:
    """Cool as the gap narrows, so that noise cannot tip the reply early. Past the crossing, stay warm."""

    def anneal(levels: Floats, temperatures: Floats) -> tuple[Floats, Floats]:
        lead = gap(levels, bad)
        return levels, np.where(lead > 0, np.minimum(temperatures, ANNEALED_SHARE * lead), temperatures)

    return anneal
