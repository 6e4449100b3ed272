"""Whether a reply holds an accepted answer."""

import re
import unicodedata
from collections.abc import Iterable


def _words(text: str) -> str:
    """In lower case, without accents, punctuation or the commas inside numbers."""
    letters = "".join(each for each in unicodedata.normalize("NFKD", text) if not unicodedata.combining(each))
    return " ".join(re.findall(r"\d+\.\d+|[^\W_]+", re.sub(r"(?<=\d),(?=\d{3})", "", letters.casefold())))


def holds_answer(reply: str, accepted: Iterable[str]) -> bool:
    """An answer counts as whole words. One that ends in a letter may be in the plural."""
    said = f" {_words(reply)} "
    return any(
        f" {answer} " in said or (answer[-1].isalpha() and f" {answer}s " in said)
        for answer in map(_words, accepted)
    )
