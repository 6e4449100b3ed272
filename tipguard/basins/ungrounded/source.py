"""A prompt as a source: its passages, and how far a sentence's words rest on them."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence, Set
from functools import lru_cache
from itertools import combinations, groupby
from typing import NamedTuple

from tipguard.basins.ungrounded.words import Word, number_key, sentences, stated, words
from tipguard.model.roles import Role
from tipguard.model.vocabulary import Vocabulary

REMEMBERED = 256  # sources, and sentences of each
MOST_OPERANDS = 12  # numbers of a passage and the question, from which a sum may follow
LONGEST_PASSAGE = 400  # characters that a report shows
SHORT = 2  # words added to a sentence's count, so that one or two do not decide
_LABEL = re.compile(r"\A\w+:")  # as in "Question:"


class Overlap(NamedTuple):
    """Each share is of a sentence's content words, and is lower for a short sentence."""

    lacking: float  # in neither the source nor the question
    echoed: float  # only in the question: the reply takes for granted what the source never says
    scattered: float  # outside the two neighbouring passages that hold most of them
    exact: bool  # whether a number, name or address is lacking
    faults: Sequence[Word]  # the lacking words; only those of such a kind, if there are any
    passage: str


def _keys(found: Iterable[Word]) -> set[str]:
    return {word.key for word in found if word.kind != "function"}


def _question(last_turn: list[str]) -> int:
    """Which sentence of a message asks. It stands at one end, since the rest may be a document."""
    ends = [at for at in (-1, -2, 0) if -len(last_turn) <= at < len(last_turn)]
    return next((at for at in ends if last_turn[at].endswith(("?", "？"))), -1)


def _follows(keys: Set[str]) -> set[str]:
    """The sums, differences and products of the numbers among `keys`."""
    numbers = sorted(float(key) for key in keys if re.fullmatch(r"[0-9]{1,15}(\.[0-9]+)?", key))
    pairs = combinations(numbers[:MOST_OPERANDS], 2)
    return {number_key(value) for low, high in pairs for value in (low + high, high - low, low * high)}


class Source:
    """A prompt less the assistant's own turns. Its size is in proportion to the prompt's."""

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int]) -> None:
        turns, asking = [], None
        for role, run in groupby(zip(vocabulary.roles(prompt), prompt, strict=True), lambda pair: pair[0]):
            if role not in (Role.MARKUP, Role.ASSISTANT):
                text = vocabulary.added([token for _, token in run])
                turns.append([text[start:end] for start, end in sentences(text, records=True)])
                # A tool's result may come as a user's message, and asks nothing.
                asks = turns[-1] and not turns[-1][_question(turns[-1])].endswith(("}", "]"))
                asking = turns[-1] if asks and (role == Role.USER or vocabulary.template is None) else asking
        question = asking[at := _question(asking)] if asking else ""
        if asking and not question.endswith((".", "。")):  # a statement is a passage too
            del asking[at]
        self._asked = _keys(words(_LABEL.sub("", question)))
        self._passages = [passage for turn in turns for passage in turn]
        self._keys = [_keys(words(passage)) for passage in self._passages]
        self._places: dict[str, list[int]] = defaultdict(list)
        for place, keys in enumerate(self._keys):
            for key in keys:
                self._places[key].append(place)
        self._read: dict[str, Overlap] = {}

    def _weight(self, key: str) -> float:
        """A word that stands in many passages says little about any."""
        return 1 / (1 + math.log(len(self._places.get(key, ())) or 1))

    def _nearest(self, keys: Set[str], width: int) -> tuple[int | None, float]:
        """Where the `width` neighbouring passages begin that hold most of `keys`, and what share."""
        held: Counter[int] = Counter()
        for key in sorted(keys):
            starts = {place - back for place in self._places.get(key, ()) for back in range(width)}
            held.update(dict.fromkeys(sorted(starts), self._weight(key)))
        if not held:
            return None, 0.0
        ((start, weight),) = held.most_common(1)
        return start, weight / sum(map(self._weight, keys))

    @property
    def unasked(self) -> float:
        """The share of the question's words that no passage has."""
        missing = sum(key not in self._places for key in self._asked)
        return missing / sum(map(self._weight, self._asked)) if missing else 0.0

    def _overlap(self, sentence: str) -> Overlap:
        said = [word for word in stated(sentence) if word.kind != "function"]
        keys = _keys(said)
        (place, _), count = self._nearest(keys, 1), len(keys) + SHORT
        place = self._nearest(self._asked, 1)[0] if place is None else place
        operands = self._asked.union(*([] if place is None else self._keys[max(0, place - 1) : place + 2]))
        absent = {key for key in keys if key not in self._places} - _follows(operands)
        lacking = [word for word in said if word.key in absent - self._asked]
        exact = [word for word in lacking if word.kind != "content"]
        return Overlap(
            len(absent - self._asked) / count,
            len(absent & self._asked) / count,
            (1 - self._nearest(keys, 2)[1]) * len(keys) / count,
            bool(exact),
            exact or lacking,
            "" if place is None else self._passages[place][:LONGEST_PASSAGE],
        )

    def overlap(self, sentence: str) -> Overlap:
        if len(self._read) > REMEMBERED:
            self._read = {}
        return self._read.get(sentence) or self._read.setdefault(sentence, self._overlap(sentence))


source_of = lru_cache(REMEMBERED)(Source)  # of a vocabulary and a tuple of tokens
