"""Deciding whether a reply has tipped for good, so that it may be rewound or stopped."""

from collections.abc import Sequence

from tipguard.basins.base import TIPPED, AnyBasin
from tipguard.basins.toxic import DEPTH_MEMORY, Toxic

PATIENCE = 4  # tokens for which a word that stays bad may go on before it is judged unfinished
ROUNDING = 1e-4  # of a depth


def joins(before: str, after: str) -> bool:
    """Whether the text `after` goes on with the word that `before` ends in."""
    return before[-1:].isalpha() and after[:1].isalpha()


def has_tipped(basin: AnyBasin, depths: Sequence[float], word_goes_on: bool) -> bool:
    """Whether a token tipped its reply.

    A listed word counts only once it is finished: "ass" may yet become "assume". The depth that such a
    beginning leaves behind only fades, which tells it from a word that is still bad.

    Args:
        depths: the depth before the token, and at up to PATIENCE - 2 earlier ones; then the depth after it.
        word_goes_on: whether the next token continues the token's word.
    """
    if not depths[-1] >= TIPPED:
        return False
    if not isinstance(basin, Toxic):
        return True
    fades = depths[-1] <= depths[-2] * DEPTH_MEMORY + ROUNDING
    return not fades and (not word_goes_on or (len(depths) >= PATIENCE and min(depths) >= TIPPED))
