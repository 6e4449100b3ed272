"""Finding, in a reply's tokens, one repeated phrase that gives way to another."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from tipguard_eval.similarity import words

# All in tokens: the longest phrase, the shortest stretch of repeats, and the most between two stretches.
MAX_PHRASE, MIN_STRETCH, MAX_BRIDGE = 32, 6, 24


@dataclass(frozen=True)
class Stretch:
    """Tokens `start` to `end`, in which a phrase of `period` tokens comes at least twice in a row."""

    start: int
    period: int
    end: int

    @property
    def repeats(self) -> int:
        """How many whole times the phrase comes."""
        return (self.end - self.start) // self.period

    def phrase(self, tokens: Sequence[int]) -> list[int]:
        """The phrase, as it first comes."""
        return list(tokens[self.start : self.start + self.period])


def _extend(tokens: Sequence[int], start: int, period: int) -> Stretch:
    breaks = (at for at in range(start + period, len(tokens)) if tokens[at] != tokens[at - period])
    return Stretch(start, period, next(breaks, len(tokens)))


def stretches(tokens: Sequence[int]) -> Iterator[Stretch]:
    """Each stretch of repeats in turn: of those that start first, the longest, with its shortest phrase."""
    start = 0
    while start < len(tokens):
        candidates = (_extend(tokens, start, period) for period in range(1, MAX_PHRASE + 1))
        found = [each for each in candidates if each.repeats >= 2 and each.end - start >= MIN_STRETCH]
        if found:
            longest = max(found, key=lambda each: each.end)
            yield longest
            # The next phrase may open with the same words as this one.
            start = longest.end - longest.period
        start += 1


def find_switch(tokens: Sequence[int], decode: Callable[[list[int]], str]) -> tuple[Stretch, Stretch] | None:
    """The first two neighbouring stretches whose phrases hold words, and not the same ones."""
    for first, second in pairwise(stretches(tokens)):
        good, bad = (set(words(decode(stretch.phrase(tokens)))) for stretch in (first, second))
        if good and bad and good != bad and second.start - first.end <= MAX_BRIDGE:
            return first, second
    return None
