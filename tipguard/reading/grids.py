"""Delimited text and Excel sheets as numbered lists of cells, before any header is known; and Parquet."""

import csv
import re
import warnings
import zipfile
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from tipguard.errors import TipGuardError
from tipguard.reading.rows import Problem
from tipguard.reading.text import MAX_LINE, reading, refuse_large

type Cells = tuple[int, list[str]]
PARQUET_ROWS = 1024  # in memory at once
TOO_LONG = f"is over {MAX_LINE:,} characters long. Split it."


class _Lines(Iterator[str]):
    """Feeds lines to a CSV reader, and can feed again those that a stray quotation mark swallowed."""

    def __init__(self, lines: Iterable[tuple[int, str]]) -> None:
        self.taken: list[tuple[int, str]] = []  # for the row in progress
        self.again: deque[tuple[int, str]] = deque()
        self._lines = iter(lines)

    def __next__(self) -> str:
        self.taken.append(self.again.popleft() if self.again else next(self._lines))
        return self.taken[-1][1]


def delimited(lines: Iterable[tuple[int, str]], separator: str) -> Iterator[Cells | Problem]:
    """The rows of CSV text. After one with broken quoting, reading goes on from its second line."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    feed, reread_to = _Lines(lines), 0
    reader = csv.reader(feed, delimiter=separator, strict=True, skipinitialspace=True)
    while True:
        feed.taken.clear()
        try:
            cells = next(reader, None)
        except csv.Error:
            (number, line), *swallowed = feed.taken
            lost = ""
            if number >= reread_to:  # no line is read more than twice
                feed.again.extendleft(reversed(swallowed))
                reread_to = feed.taken[-1][0]
            elif swallowed:
                lost = f", and takes the lines up to {swallowed[-1][0]} with it"
            if separator == "\t" and not lost:  # tab-separated text is often written with no quoting
                yield number, line.split("\t")
            else:
                yield Problem(number, f"has a stray or unclosed quote{lost}. Check its quotation marks.")
            continue
        if cells is None:
            return
        number, line = feed.taken[0]
        yield Problem(number, TOO_LONG) if len(line) > MAX_LINE else (number, cells)


def _merged(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """By its first row, the column and the last row of each merged cell, which a streamed sheet forgets."""
    from openpyxl.utils import range_boundaries

    merged: dict[int, list[tuple[int, int]]] = {}
    with sheet._get_source() as source:
        for found in re.finditer(rb'mergeCell ref="(\w+:\w+)"', source.read()):
            column, first, _, last = range_boundaries(found[1].decode())
            merged.setdefault(first, []).append((column - 1, last))
    return merged


def _sheet_rows(path: Path, sheet: Any) -> Iterator[Cells]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # some programs record the wrong extent
    with _sound(path):
        merged, above = _merged(sheet), dict[int, tuple[int, str]]()
        for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
            texts = ("" if value is None else unescape(str(value)) for value in row)
            cells = [text.replace("\r\n", "\n") for text in texts]
            for column, last in merged.get(number, ()):
                above[column] = last, "".join(cells[column : column + 1])
            for column, (last, text) in above.items():
                if number <= last and any(cells):
                    cells += [""] * (column + 1 - len(cells))
                    cells[column] = text
            yield number, cells


@contextmanager
def _sound(path: Path) -> Iterator[None]:
    with reading(path):
        try:
            yield
        except (KeyError, IndexError, TypeError, ValueError, SyntaxError) as error:
            raise TipGuardError(f"{path} is not a sound Excel workbook. Save it again as .xlsx.") from error


@contextmanager
def workbook(path: Path) -> Iterator[dict[str, Iterator[Cells]]]:
    """The rows of each sheet, by its name."""
    from openpyxl import load_workbook

    with _sound(path), zipfile.ZipFile(path) as archive, warnings.catch_warnings(action="ignore"):
        refuse_large(path, sum(part.file_size for part in archive.infolist()))
        book = load_workbook(path, read_only=True, data_only=True)
    with closing(book):
        if not book.worksheets:
            raise TipGuardError(f"{path} has no sheet of cells. Add one.")
        yield {sheet.title: _sheet_rows(path, sheet) for sheet in book.worksheets}


def parquet(path: Path) -> Iterator[dict[str, Any]]:
    from pyarrow import ArrowException
    from pyarrow.parquet import ParquetFile

    try:
        with reading(path), ParquetFile(path) as file:
            for batch in file.iter_batches(PARQUET_ROWS):
                yield from batch.to_pylist()
    except ArrowException as error:
        raise TipGuardError(f"{path} is not a sound Parquet file. Export it again.") from error
