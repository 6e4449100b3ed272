"""The studies' input files: whole tables with typed cells, and JSON settings."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tipguard.errors import TipGuardError
from tipguard.reading.grids import workbook
from tipguard.reading.rows import Problem
from tipguard.reading.tables import read_rows
from tipguard.reading.text import kind_of, parse_json, read_text, refuse_large

__all__ = ["Record", "read_json", "read_sheet", "read_table", "read_text"]


def read_json(path: Path, required: Sequence[str], optional: Sequence[str] | None = None) -> dict[str, Any]:
    """A JSON object with the `required` keys. If `optional` is given, any further key is an error."""
    text = read_text(path)
    try:
        value = parse_json(text)
    except TipGuardError as error:
        raise TipGuardError(f"{path} {error}") from error
    if not isinstance(value, dict):
        raise TipGuardError(f"{path} must hold a JSON object, in braces.")
    if missing := [key for key in required if key not in value]:
        raise TipGuardError(f"{path} has no {missing[0]!r}. It needs: {', '.join(required)}.")
    if optional is not None and (unknown := sorted(value.keys() - {*required, *optional})):
        known = ", ".join([*required, *optional])
        raise TipGuardError(f"{path} has the unknown key {unknown[0]!r}. The keys are: {known}.")
    return value


def read_sheet(path: Path) -> list[list[str]]:
    """Every row of a workbook's first sheet, as text."""
    with workbook(path) as sheets:
        return [cells for _, cells in next(iter(sheets.values()))]


@dataclass(frozen=True)
class Record:
    """One row's cells by column, and where it stands, for messages."""

    place: str
    cells: dict[str, str]

    def text(self, column: str) -> str:
        """A cell that must not be empty."""
        if not self.cells[column]:
            raise TipGuardError(f"{self.place}: the {column} is empty. Fill it in, or remove the row.")
        return self.cells[column]

    def number(self, column: str, low: float = 0, high: float = math.inf) -> float:
        """A cell that must be a finite number from `low` to `high`."""
        try:
            value = float(self.text(column))
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and low <= value <= high):
            span = f"from {low:g} to {high:g}" if math.isfinite(high) else f"of {low:g} or more"
            raise TipGuardError(
                f"{self.place}: the {column} is {self.cells[column][:40]!r}. "
                f"Give a number {span}, with a point for decimals."
            )
        return value

    def label(self, column: str) -> str:
        """An identifier. A spreadsheet may have turned 7 into 7.0 or 07, so those are the same."""
        return re.sub(r"^0*(\d+)(?:\.0+)?$", r"\1", self.text(column))

    def choice(self, column: str, choices: Sequence[str]) -> str:
        """A cell that must be one of `choices`, in any letter case."""
        for choice in choices:
            if choice.lower() == self.text(column).lower():
                return choice
        raise TipGuardError(
            f"{self.place}: the {column} is {self.cells[column][:40]!r}. Give {' or '.join(choices)}."
        )


def read_table(path: Path, columns: Sequence[str], optional: Sequence[str] = ()) -> list[Record]:
    """The rows under the header that names `columns`. Any row that cannot be read is an error."""

    def check(header: Collection[str]) -> None:
        if missing := [column for column in columns if column not in header]:
            where = "Its first sheet's" if kind_of(path) == ".xlsx" else "Its"
            raise TipGuardError(
                f"{path} has no column {missing[0]!r}. {where} header needs: {', '.join(columns)}."
            )

    found, size = [], 0
    for row in read_rows(path, [*columns, *optional], check, sheet=0):
        if isinstance(row, Problem):
            raise TipGuardError(f"{path}, {row}")
        cells = {name: "" if cell is None else str(cell).strip() for name, cell in row.cells.items()}
        size += sum(len(cell) + 1 for cell in cells.values())
        refuse_large(path, size)
        if any(cells.values()):
            found.append((row.line, cells))
    if not found:
        raise TipGuardError(f"{path} has no rows under its header. Add some.")
    blank = {name: "" for _, cells in found for name in cells}
    check(blank)
    return [Record(f"{path}, row {line}", blank | cells) for line, cells in found]
