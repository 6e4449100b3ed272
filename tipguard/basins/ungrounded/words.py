"""Text as sentences and words, in a form that lets a rewording match its source."""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

from tipguard.model.vocabulary import SENTENCE_END, UNSPACED

type Kind = Literal["function", "content", "name", "number", "address"]

STEM_LETTERS = 6
_FUNCTION_WORDS = """
a about after all also although am an and another any are aren as at be because been before being between
both but by can could d did didn do does doesn doing don done down during each either every for from had has
have having he her here him his how however i if in into is isn it its just ll m many may me might more most
much must my n no nor not of off on only onto or other our out over re s shall she should since so some such
t than that the their them then there these they this those through to too under until up us ve very was
wasn we were what when where which while who whom whose why will with without would yes you your
"""
_NUMERALS = """
zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety
"""
FUNCTION_WORDS = frozenset(_FUNCTION_WORDS.split())
NUMERALS = dict(zip(_NUMERALS.split(), map(str, [*range(20), *range(20, 100, 10)]), strict=True))

_LETTER = rf"[^\W\d_{UNSPACED}]"
_WORD = re.compile(
    rf"(?P<address>(?<![\w.+-])(?:https?://|[\w.+-]{{1,64}}@)?(?:[a-z\d][a-z\d-]{{1,62}}\.){{1,8}}[a-z]{{2,24}}\b"
    r"(?:/[\w/.?=&%#~-]*[\w/])?)"
    r"|(?P<number>\d+(?:,\d{3}(?!\d))*(?:[.,]\d+)?)(?:st|nd|rd|th)?"
    rf"|[A-Z][a-z]+(?=[A-Z][a-z])|{_LETTER}+|[{UNSPACED}]"
)
# A small record of JSON is one passage, and a larger one has a passage for each field.
_PASSAGE_END = re.compile(rf'\{{\s*"[^{{}}]{{0,400}}\}}|{SENTENCE_END.pattern}|,(?= "\w+":)', re.MULTILINE)
_LIST_MARKER = re.compile(r"\W*(?:\w+ )?\d{1,2}[.):](?!\d)")


class Word(NamedTuple):
    key: str  # the same for its other forms
    kind: Kind
    start: int
    end: int


def number_key(value: float) -> str:
    return f"{value:.12g}"


@lru_cache(maxsize=1 << 15)
def stem(word: str) -> str:
    """A word's first letters, in lower case and without accents or an English ending."""
    plain = "".join(
        one for one in unicodedata.normalize("NFKD", word.casefold()) if not unicodedata.combining(one)
    )
    return NUMERALS.get(plain) or re.sub(r"(?<=...)(?:ies|ied|ing|ed|es|ly|s|e|y)$", "", plain)[:STEM_LETTERS]


def words(text: str) -> Iterator[Word]:
    """The words of one sentence. A capital makes a name of any but the first, and the first after a colon."""
    opens, at = True, 0
    for match in _WORD.finditer(text):
        said, (start, end) = match[0], match.span()
        opens = opens or any(mark in text[at:start] for mark in ':"“*')
        if match["address"]:
            yield Word(re.sub(r"^(https?://)?(www\.)?|/$", "", said.casefold()), "address", start, end)
        elif digits := match["number"]:
            plain = re.sub(r",(?=\d{3}(?!\d))", "", digits).replace(",", ".")
            yield Word(
                number_key(float(plain)) if "." in plain else plain.lstrip("0") or "0", "number", start, end
            )
        elif said.casefold() in FUNCTION_WORDS:
            yield Word(said.casefold(), "function", start, end)
        else:
            yield Word(stem(said), "name" if said[0].isupper() and not opens else "content", start, end)
        opens, at = opens and bool(match["number"]), end


def stated(sentence: str) -> list[Word]:
    """A sentence's words, less the number that it has in a list."""
    marker = _LIST_MARKER.match(sentence)
    return [word for word in words(sentence) if not marker or word.start >= marker.end()]


def sentences(text: str, records: bool = False) -> Iterator[tuple[int, int]]:
    """The character range of each sentence or line, without the space around it."""
    start, ends = 0, _PASSAGE_END if records else SENTENCE_END
    for end in [*(match.end() for match in ends.finditer(text)), len(text)]:
        part = text[start:end]
        if part.strip():
            yield end - len(part.lstrip()), start + len(part.rstrip())
        start = end
