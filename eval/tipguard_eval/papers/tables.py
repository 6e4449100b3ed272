"""The one reader of users' files: tables (CSV, TSV, Excel, JSON Lines), JSON and plain text."""

import csv
import gzip
import io
import json
import math
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from tipguard.errors import TipGuardError

MAX_BYTES = 200_000_000
# How far down the header may lie, below titles and empty rows.
HEADER_ROWS = 30
SEPARATORS = ",;\t|"


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise TipGuardError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile, csv.Error, RecursionError) as error:
        cause = getattr(error, "strerror", None) or error
        raise TipGuardError(f"Cannot read {path}: {cause}. Check the path and the file's format.") from error


def _refuse_large(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise TipGuardError(f"{path} holds over {MAX_BYTES // 10**6} MB. Give a part of it.")


def read_text(path: Path) -> str:
    """A UTF-8 file, unpacked if its name ends in .gz."""
    with _reading(path), gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
        _refuse_large(path, len(content))
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()


def _json_object(text: str, place: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise TipGuardError(f"{place} is not valid JSON: {error}. Correct it.") from error
    if not isinstance(value, dict):
        raise TipGuardError(f"{place} must hold a JSON object, in braces.")
    return value


def read_json(path: Path, required: Sequence[str], optional: Sequence[str] | None = None) -> dict[str, Any]:
    """A JSON object with the `required` keys. If `optional` is given, any further key is an error."""
    value = _json_object(read_text(path), str(path))
    if missing := [key for key in required if key not in value]:
        raise TipGuardError(f"{path} has no {missing[0]!r}. It needs: {', '.join(required)}.")
    if optional is not None and (unknown := sorted(value.keys() - {*required, *optional})):
        known = ", ".join([*required, *optional])
        raise TipGuardError(f"{path} has the unknown key {unknown[0]!r}. The keys are: {known}.")
    return value


def _as_cells(values: Any) -> list[str]:
    return ["" if value is None else str(value) for value in values]


def read_sheet(path: Path) -> list[list[str]]:
    """Every row of a workbook's first sheet, as text."""
    from openpyxl import load_workbook  # type: ignore[import-untyped, unused-ignore]

    with _reading(path):
        with zipfile.ZipFile(path) as archive:
            _refuse_large(path, sum(part.file_size for part in archive.infolist()))
        try:
            with closing(load_workbook(path, read_only=True, data_only=True)) as book:
                sheet = book.worksheets[0]
                sheet.reset_dimensions()  # some programs record the wrong extent
                return [_as_cells(row) for row in sheet.iter_rows(values_only=True)]
        except (KeyError, IndexError, ValueError, SyntaxError) as error:
            raise TipGuardError(f"{path} is not a sound Excel workbook. Save it again as .xlsx.") from error


def column_name(heading: str) -> str:
    """A heading without its case, spacing or punctuation."""
    return "_".join(re.findall(r"[^\W_]+", heading.lower()))


def _matches(rows: Sequence[Sequence[str]], columns: Sequence[str]) -> list[int]:
    """For each row that could be the header, how many of `columns` it names."""
    return [len(set(columns) & set(map(column_name, row))) for row in rows[:HEADER_ROWS]] or [0]


def _delimited_rows(path: Path, columns: Sequence[str]) -> list[list[str]]:
    text = read_text(path)

    def rows(separator: str, strict: bool) -> Any:
        return csv.reader(io.StringIO(text, newline=""), delimiter=separator, strict=strict)

    with _reading(path):
        heads = {mark: list(islice(rows(mark, strict=False), HEADER_ROWS)) for mark in SEPARATORS}
        separator = max(SEPARATORS, key=lambda mark: max(_matches(heads[mark], columns)))
    reader = rows(separator, strict=True)
    try:
        return list(reader)
    except csv.Error as error:
        raise TipGuardError(f"{path}, line {reader.line_num}: {error}. Check its quotation marks.") from error


def _json_rows(path: Path) -> list[list[str]]:
    lines = enumerate(read_text(path).split("\n"), 1)
    records = [_json_object(line, f"{path}, line {number}") if line.strip() else {} for number, line in lines]
    keys = list(dict.fromkeys(key for record in records for key in record))
    return [keys, *(_as_cells(map(record.get, keys)) for record in records)]


@dataclass(frozen=True)
class Row:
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


def read_table(path: Path, columns: Sequence[str], optional: Sequence[str] = ()) -> list[Row]:
    """The rows under the header that names `columns`. Titles above it and empty rows are skipped."""
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    if kind == ".jsonl":
        rows = _json_rows(path)
    else:
        rows = read_sheet(path) if kind == ".xlsx" else _delimited_rows(path, [*columns, *optional])
    matches = _matches(rows, columns)
    start = matches.index(max(matches))
    header = [column_name(heading) for heading in rows[start]] if rows else []
    for column in columns:
        if header.count(column) != 1:
            count = "more than one" if column in header else "no"
            where = "Its first sheet's" if kind == ".xlsx" else "Its"
            raise TipGuardError(
                f"{path} has {count} column {column!r}. {where} header needs: {', '.join(columns)}."
            )
    table = []
    for number, row in enumerate(rows[start + 1 :], start + (1 if kind == ".jsonl" else 2)):
        cells, place = [cell.strip() for cell in row], f"{path}, row {number}"
        if any(cells[len(header) :]):
            raise TipGuardError(f"{place} has more cells than the header. Put texts in quotation marks.")
        if any(cells) and row != rows[start]:
            table.append(Row(place, dict(zip(header, cells + [""] * len(header), strict=False))))
    if not table:
        raise TipGuardError(f"{path} has no rows under its header. Add some.")
    return table
