"""What the readers yield: a row, or the reason that one cannot be read."""

import re
from functools import lru_cache
from typing import Any, NamedTuple


class Row(NamedTuple):
    line: int  # where it starts, from 1; in a workbook, the row's number
    cells: dict[str, Any]  # by `column_name`: text, or from JSON any value


class Problem(NamedTuple):
    line: int
    cause: str  # reads on from "line 7"

    def __str__(self) -> str:
        return f"line {self.line} {self.cause}"


@lru_cache(maxsize=1024)
def column_name(heading: str) -> str:
    """A heading without its case, spacing or punctuation."""
    return "_".join(re.findall(r"[^\W_]+", heading.lower()))


def quoted(value: object, most: int = 40) -> str:
    """The start of a user's value, on one line, in a form that cannot command a terminal."""
    text = str(value)
    return repr(text[:most] + "…" * (len(text) > most))
