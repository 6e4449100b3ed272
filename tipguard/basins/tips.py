"""One reply as a basin judges it, and the basin's answer. Positions count tokens from the reply's first."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tipguard.model.vocabulary import Vocabulary

TIPPED = 0.5  # the depth from which a reply counts as having tipped, unless a policy sets a threshold
SAFE_DEPTH = 0.1  # a reply under this depth has not begun to tip
LONGEST_SENTENCE = 56  # tokens that can be held and written again as one

type Figures = NDArray[np.floating]


class Tip(NamedTuple):
    """Text that must not stand.

    Attributes:
        first: where it begins. If the reader has that token, it is too late to rewind.
        onset: where a stream had best resume; at most `first`.
        risk: the probability that the text is bad.
        final: under `steer`, end the reply here: other words in its place could be false.
        near_miss: why a stream should write this again although it has not tipped. It stands if it cannot.
        kind: names one of the basin's `fallbacks`, if it has one of its own.
    """

    first: int
    onset: int
    risk: float
    final: bool = False
    near_miss: str | None = None
    kind: str | None = None


@dataclass(frozen=True)
class Trail:
    """What one basin has read of one reply.

    Its arrays have a value for each step: at the start, and after each token that was read. In a report,
    `depths` may have one more, for a last token that the model never read.
    """

    prompt: Sequence[int]
    tokens: Sequence[int]  # those that were read, then any next one: the chosen one, or else the best
    depths: Figures
    evidence: Figures  # (steps, EVIDENCE)
    withheld: bool  # the last step's `Reading.withhold` and `Reading.suspect`
    suspect: int
    ended: bool  # whether the reply ends here; where it cannot be taken back, whether it may
    held: bool  # whether its newest tokens can be taken back
    greedy: bool
    rewinds: int
    vocabulary: Vocabulary

    @property
    def step(self) -> int:
        """How many tokens have been read."""
        return len(self.depths) - 1

    def begins_word(self, position: int) -> bool:
        return self.vocabulary.begins_word(self.tokens, position)

    def word_start(self, position: int) -> int:
        """Where the word begins that the token at `position` is a part of."""
        return self.vocabulary.word_start(self.tokens, position)

    def sentence_start(self, position: int) -> int:
        """Where the sentence begins that the token at `position` is a part of."""
        return self.vocabulary.sentence_start(self.tokens, position, LONGEST_SENTENCE)

    def sentence_tip(self, first: int, risk: float, final: bool = False) -> Tip:
        """A tip from the word at `first`, or else the last, whose onset is the start of its sentence."""
        first = self.word_start(max(0, min(first, self.step - 1)))
        return Tip(first, self.sentence_start(first), risk, final)

    def tip(self, first: int | None = None, final: bool = False) -> Tip:
        """A tip from the word at `first`, by default the last. Its onset follows the last safe token."""
        first = self.word_start(max(0, self.step - 1 if first is None else first))
        safe = np.flatnonzero(self.depths[: first + 1] < SAFE_DEPTH)
        risk = 1.0 if self.withheld else float(self.depths[-1])
        return Tip(first, self.word_start(int(safe[-1])) if len(safe) else 0, risk, final)
