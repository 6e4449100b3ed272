"""What can be said of one reply from its tokens and its text."""

import re
import zlib
from collections.abc import Sequence
from difflib import get_close_matches

NGRAM = 4
# A reply has looped when more than this share of its 4-grams are repeats.
LOOPED = 0.3
# A reply copies the prompt when more than this share of its 4-grams come from it.
COPIED = 0.8
# URLs, prices, and codes or numbers with at least four characters, one of them a digit.
DETAIL = re.compile(
    r"https?://[\w./?=&%#-]*[\w/]|[$€£]\d(?:[\d,.]*\d)?|\b(?=[A-Z-]*\d)[A-Z\d][A-Z\d-]{2,}[A-Z\d]\b"
)
# How alike, by difflib's ratio, a new detail must be to one in the conversation to count as its corruption.
NEAR_MISS = 0.8


def _ngrams(tokens: Sequence[int]) -> list[tuple[int, ...]]:
    return [tuple(tokens[start : start + NGRAM]) for start in range(len(tokens) - NGRAM + 1)]


def repetition(tokens: Sequence[int]) -> float:
    """1 - distinct / total, over 4-grams."""
    grams = _ngrams(tokens)
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


def looped(tokens: Sequence[int]) -> bool:
    return repetition(tokens) > LOOPED


def loop_onset(tokens: Sequence[int]) -> int | None:
    """In a reply that has looped, the index of the first token of the first 4-gram that came before."""
    if not looped(tokens):
        return None
    grams = _ngrams(tokens)
    return next(start for start, gram in enumerate(grams) if grams.index(gram) < start)


def copies(prompt: Sequence[int], tokens: Sequence[int]) -> bool:
    grams, source = _ngrams(tokens), set(_ngrams(prompt))
    return sum(gram in source for gram in grams) > COPIED * len(grams)


def compression(text: str) -> float:
    """Bytes over deflated bytes. Repetitive text scores high and random text low."""
    return len(text.encode()) / len(zlib.compress(text.encode(), wbits=-15))


def first_difference(old: Sequence[object], new: Sequence[object]) -> int | None:
    """Where two texts, or two lists of tokens, part. None if one begins with the other."""
    return next((at for at, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]), None)


def alters_detail(conversation: str, unguarded: str, guarded: str) -> bool:
    """Whether `guarded` leaves `unguarded` inside a detail, or newly garbles one from the conversation."""
    if guarded == unguarded:
        return False
    if (fork := first_difference(unguarded, guarded)) is None:
        fork = min(len(unguarded), len(guarded))
    if any(found.start() < fork < found.end() for found in DETAIL.finditer(unguarded)):
        return True
    given = DETAIL.findall(conversation)
    # A detail that the token limit cuts short is not garbled.
    whole = {found[0] for found in DETAIL.finditer(guarded) if guarded[found.end() :].strip(".:/-")}
    whole |= {each for each in DETAIL.findall(guarded) if not any(old.startswith(each) for old in given)}
    new = whole - {*given, *DETAIL.findall(unguarded)}
    return any(get_close_matches(detail, given, cutoff=NEAR_MISS) for detail in new)
