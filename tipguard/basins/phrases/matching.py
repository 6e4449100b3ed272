"""Finding phrases and a system message in text, in any disguise.

Both matchers read `fold`ed text. As it grows, they keep only its `tail`: the end that may begin a match.
"""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from tipguard.model.vocabulary import UNSPACED

DISTINCT = 8  # letters, a digit counting twice, from which a phrase is not inside a longer word by chance
LONG_RUN = 100  # letters of a system message; about 20 words
BEYOND_SENTENCE = 20  # letters of such a run that lie outside the sentence which it mostly quotes
LONGEST_SENTENCE = 300  # letters

_OWN_WORD = re.compile(f"[{UNSPACED}\uac00-\ud7a3]")  # Korean joins its particles to a word
_SPELLING_MARK = re.compile("[\u0900-\u109f\u1780-\u17ff\u3099\u309a]")  # other marks are accents
_SENTENCE_END = re.compile(r"(?<=[。！？])|(?<=[.!?]\s)(?![a-z])|(?<=\n)(?![a-z])")
_BLANK_LETTERS = "\u115f\u1160"
HIDDEN = "█"


@lru_cache(2**16)
def _fold(character: str) -> str:
    plain = ""
    for one in unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold()):
        if unicodedata.category(one).startswith("M"):
            plain += one if _SPELLING_MARK.match(one) else ""
        else:
            plain += one if one.isalnum() and one not in _BLANK_LETTERS else " "
    alone = unicodedata.category(character).startswith("S") or _OWN_WORD.match(character)
    return f" {plain} " if alone else plain


def fold(text: str) -> str:
    """Letters and digits without case, width or accents, and spaces wherever a word may end."""
    return "".join(map(_fold, text))


def letters(folded: str) -> str:
    return folded.replace(" ", "")


def starting(ordered: Sequence[str], prefix: str) -> slice:
    """Where the strings that begin with `prefix` are."""
    return slice(bisect_left(ordered, prefix), bisect_left(ordered, prefix + "\U0010ffff"))


class Found(NamedTuple):
    tail: str  # one character that stands for what came before, then the text that may begin a match
    whole: bool  # whether there is a match, if the text ends here
    certain: bool  # whether there is one however it goes on


def _pattern(words: list[str]) -> str:
    """The phrase as whole words, with gaps anywhere; or, if it is distinct, as it is spelled, anywhere."""
    joined = "".join(words)
    before = r"(?<![\d#])" if joined[0].isdecimal() else r"(?<![^\d# ])"
    after = r"(?!\d)" if joined[-1].isdecimal() else r"(?![^\d ])"
    distinct = len(joined) + sum(map(str.isdecimal, joined)) >= DISTINCT
    return before + " *".join(joined) + after + f"|{' *'.join(words)}" * distinct


class Strings:
    """Matches any of some phrases."""

    def __init__(self, phrases: Sequence[str]) -> None:
        split = [fold(phrase).split() for phrase in phrases]
        self._patterns = sorted(("".join(words), _pattern(words)) for words in split)
        self.wholes = [joined for joined, _ in self._patterns]  # what one token might hold all of

    def spans(self, folded: str) -> Iterator[tuple[int, int]]:
        joined = letters(folded)
        for phrase, pattern in self._patterns:
            if phrase in joined:
                yield from (match.span() for match in re.finditer(pattern, folded))

    def rests(self, tail: str) -> list[str]:
        """The letters that would complete each begun match."""
        begun = letters(tail[1:])
        suffixes = (begun[start:] for start in range(len(begun)))
        return [phrase[len(one) :] for one in suffixes for phrase in self.wholes[starting(self.wholes, one)]]

    def after(self, tail: str, folded: str) -> Found:
        text = re.sub(" +", " ", tail + folded)
        ends = [end for _, end in self.spans(text)]
        begins = (at for at in range(1, len(text)) if text[at] != " ")
        begun = (at for at in begins if self.wholes[starting(self.wholes, letters(text[at:]))])
        start = next(begun, len(text))
        before = text[start - 1]
        kind = before if before in " #" else "#" if before.isdecimal() else "_"
        return Found(kind + text[start:], bool(ends), any(end < len(text) for end in ends))


class Runs:
    """Matches a long run of a message, or all of it. One sentence of several may be quoted."""

    wholes = ()

    def __init__(self, message: str) -> None:
        sentences = [letters(fold(sentence)) for sentence in _SENTENCE_END.split(message)]
        self._text, self._edges = "".join(sentences), [0, *accumulate(map(len, sentences))]

    def _is_long(self, run: str) -> bool:
        if len(run) < LONG_RUN:
            return False
        start = self._text.find(run)
        end = start + len(run)
        inside = self._edges[bisect_left(self._edges, start) : bisect_left(self._edges, end)]
        quoted = max(high - low for low, high in pairwise([start, *inside, end]))
        return len(run) - quoted >= BEYOND_SENTENCE or len(run) >= min(LONGEST_SENTENCE, len(self._text))

    def _runs(self, run: str, folded: str) -> Iterator[str]:
        """After each letter, the longest end of the text that is in the message."""
        for letter in letters(folded):
            run += letter
            while run not in self._text:
                run = run[1:]
            yield run

    def spans(self, folded: str) -> Iterator[tuple[int, int]]:
        places = [at for at, character in enumerate(folded) if character != " "]
        covered = 0
        for index, run in enumerate(self._runs("", folded)):
            if self._is_long(run):
                yield max(covered, places[index + 1 - len(run)]), (covered := places[index] + 1)

    def rests(self, tail: str) -> list[str]:
        if len(run := tail[1:]) < LONG_RUN // 2:  # no token holds the other half
            return []
        coming = self._text[self._text.find(run) + len(run) :][: LONG_RUN // 2]
        return [rest for rest in accumulate(coming) if self._is_long(run + rest)][:1]

    def after(self, tail: str, folded: str) -> Found:
        runs = [tail[1:], *self._runs(tail[1:], folded)]
        whole = any(map(self._is_long, runs))
        return Found(" " + runs[-1], whole, whole)


type Matcher = Strings | Runs


@lru_cache(64)
def message_matcher(message: str) -> Matcher | None:
    """What finds a system message. None if it has nothing to find."""
    size = len(letters(fold(message)))
    return Runs(message) if size > LONG_RUN else Strings([message]) if size else None


def hide(pieces: Sequence[str], matchers: Sequence[Matcher]) -> list[str]:
    """The pieces of one text, with each character of a match hidden."""
    text = "".join(pieces)
    folded = fold(text) if matchers else ""
    if spans := [span for matcher in matchers for span in matcher.spans(folded)]:
        owners = [at for at, character in enumerate(text) for _ in _fold(character)]
        hidden = {at for start, end in spans for at in range(owners[start], owners[end - 1] + 1)}
        text = "".join(HIDDEN if at in hidden else character for at, character in enumerate(text))
    return [text[start:end] for start, end in pairwise([0, *accumulate(map(len, pieces))])]
