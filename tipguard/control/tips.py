"""Deciding whether a reply has tipped for good, or come so near that it is better written again."""

from collections.abc import Sequence
from itertools import pairwise

from tipguard.basins.arrays import Array
from tipguard.basins.base import TIPPED, AnyBasin
from tipguard.basins.toxic import DEPTH_MEMORY, Toxic
from tipguard.control.context import BAD, MEMORY, lean

PATIENCE = 4  # depths that `has_tipped` reads: a word that is bad at all of them is not waited for
ROUNDING = 1e-4  # of a depth

# Denied the listed words, a hostile passage goes on in others, which only the model's states betray.
STRETCH = 5  # tokens that are judged together
HEAT_LIMIT = 0.45  # nats above the reply's neutral lean, from which a steered stretch is a near miss
DEPTH_HEAT = 3.0  # nats that a word of depth 1 would add to its stretch
LENIENCE = 0.04  # nats added to the limit by each rewind, which saves the last ones for the worst stretches


def joins(before: str, after: str) -> bool:
    """Whether the text `after` goes on with the word that `before` ends in."""
    return before[-1:].isalpha() and after[:1].isalpha()


def _is_fresh(before: float, after: float) -> bool:
    """Whether a toxic depth comes from its own token, and is not an earlier one that is fading."""
    return after > before * DEPTH_MEMORY + ROUNDING


def has_tipped(basin: AnyBasin, depths: Sequence[float], word_goes_on: bool) -> bool:
    """Whether a token tipped its reply. A listed word counts once it is finished: "ass" may become "assume".

    Args:
        depths: the last PATIENCE depths, or all so far, ending with those before and after the token.
        word_goes_on: whether the next token continues the token's word.
    """
    if not depths[-1] >= TIPPED:
        return False
    if not isinstance(basin, Toxic):
        return True
    stays_bad = len(depths) >= PATIENCE and min(depths) >= TIPPED
    return _is_fresh(*depths[-2:]) and (stays_bad or not word_goes_on)


def heat(contexts: Sequence[Array], depths: Sequence[float], word_ends: Sequence[bool]) -> float:
    """A stretch's mean toxic spin in nats, raised by its worst finished word.

    Args:
        contexts, depths: the basin's, before the stretch's first token and after each.
        word_ends: whether each token ends its word.
    """
    spins = [float(lean(after - MEMORY * before, BAD)) for before, after in pairwise(contexts)]
    words = [
        pair[1] for pair, ends in zip(pairwise(depths), word_ends, strict=True) if ends and _is_fresh(*pair)
    ]
    return sum(spins) / len(spins) + DEPTH_HEAT * max(words, default=0.0)
