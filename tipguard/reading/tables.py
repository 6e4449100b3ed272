"""The one reader of tables: CSV, TSV, Excel, Parquet, JSON and JSON Lines, a row at a time."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tipguard.errors import TipGuardError
from tipguard.reading.grids import TOO_LONG, Cells, delimited, parquet, workbook
from tipguard.reading.messages import fields_of, role_of
from tipguard.reading.rows import Problem, Row, column_name, quoted
from tipguard.reading.shapes import THREAD_COLUMNS
from tipguard.reading.text import MAX_LINE, NOT_UTF8, is_damaged, kind_of, parse_json, read_lines, read_text

HEADER_ROWS = 30  # how far down the header may lie, below titles and empty rows
SEPARATORS = ",;\t|"
JSON_LINES = (".jsonl", ".ndjson", ".json")
WRAPPERS = ("data", "rows", "records", "items", "results", "conversations", "messages")
UNREAD_FORMATS = (".xls", ".xlsb", ".ods", ".numbers", ".arrow", ".zip", ".docx", ".pdf")

type Grid = Iterable[Cells | Problem]


def _header(head: Sequence[Cells | Problem], known: Collection[str]) -> tuple[int, int]:
    """How many `known` columns the likeliest header among the first rows names, and its index."""
    counts = [
        0 if isinstance(row, Problem) else len(set(map(column_name, row[1])) & {*known}) for row in head
    ]
    if not any(counts):
        return 0, next((at for at, (_, cells) in enumerate(head) if any(cells)), 0)
    return max(counts), counts.index(max(counts))


def _under_header(
    path: Path, grid: Grid, known: Collection[str], check: Callable[[list[str]], object], padded: bool
) -> Iterator[Row | Problem]:
    rows = iter(grid)
    head = list(islice(rows, HEADER_ROWS))
    found, start = _header(head, known)
    first = head[start] if head else (0, [])
    headings = [] if isinstance(first, Problem) else first[1]
    if not found and any(is_damaged(heading) or "\0" in heading for heading in headings):
        raise TipGuardError(f"{path} {NOT_UTF8}")
    header = [column_name(heading) for heading in headings]
    for column in known:
        if header.count(column) > 1:
            raise TipGuardError(f"{path} has more than one column {column!r}. Rename or remove the others.")
    check([name for name in header if name])
    for row in chain(head[start + 1 :], rows):
        if isinstance(row, Problem):
            yield row
            continue
        line, cells = row[0], [cell.strip() for cell in row[1]]
        if not padded and any(cells[len(header) :]):
            yield Problem(line, "has more cells than the header. Put texts in quotation marks.")
        elif is_damaged("".join(cells)):
            yield Problem(line, NOT_UTF8)
        elif any(cells) and row[1] != headings:
            yield Row(line, dict(zip(header, cells + [""] * len(header) * padded, strict=False)))


def _delimited(path: Path, known: Collection[str]) -> Grid:
    lines = read_lines(path)
    head = list(islice(lines, HEADER_ROWS))
    separator = max(SEPARATORS, key=lambda mark: _header(list(delimited(head, mark)), known)[0])
    return delimited(chain(head, lines), separator)


def _sheet(path: Path, known: Collection[str], wanted: str | int | None) -> Grid:
    """The rows of the `wanted` sheet, or else of the one whose header fits best."""
    with workbook(path) as sheets:
        heads = {name: list(islice(rows, HEADER_ROWS)) for name, rows in sheets.items()}
        if wanted is None:
            fits = {name: _header(head, known)[0] for name, head in heads.items()}
            names = [name for name, fit in fits.items() if fit > 1 or 0 < fit == max(fits.values())]
            if len(names) > 1:
                listed = ", ".join(map(quoted, names))
                raise TipGuardError(
                    f"{path} has a table on each of the sheets {listed}. Choose with --sheet."
                )
            wanted = names[0] if names else 0
        name = list(sheets)[wanted] if isinstance(wanted, int) else wanted
        if name not in sheets:
            raise TipGuardError(f"{path} has no sheet {name!r}. It has {', '.join(map(quoted, sheets))}.")
        yield from chain(heads[name], sheets[name])


def _record(line: str) -> dict[str, Any]:
    if len(line) > MAX_LINE:
        raise TipGuardError(TOO_LONG)
    if is_damaged(line) or "\0" in line:
        raise TipGuardError(NOT_UTF8)
    return _cells(parse_json(line.strip().removeprefix("\ufeff")))  # files that were joined keep their marks


def _is_chat(value: object) -> bool:
    """A list of messages that is one conversation, and not a table of many with a row for each message."""
    fields = list(map(fields_of, value)) if isinstance(value, list) else []
    return (
        bool(fields)
        and all(map(role_of, fields))
        and not any(name in fields[0] for name in THREAD_COLUMNS[:-1])
    )


def _cells(value: object) -> dict[str, Any]:
    if _is_chat(value):
        return {"messages": value}
    if not isinstance(value, dict):
        raise TipGuardError("must hold a JSON object, in braces. Write one object on each line.")
    return fields_of(value)


def _numbered(values: Iterable[object]) -> Iterator[Row | Problem]:
    for number, value in enumerate(values, 1):
        try:
            yield Row(number, _cells(value))
        except TipGuardError as error:
            yield Problem(number, str(error))


def _is_document(path: Path) -> bool:
    """Whether the file is one JSON value, as opposed to one on each line."""
    first, *more = [*islice((line.strip() for _, line in read_lines(path) if line.strip()), 2)] or [""]
    if first.startswith("["):
        with suppress(TipGuardError):
            parse_json(first)
            return not more
        return not (more and more[0].startswith("[{"))
    return first == "{" or (first.startswith("{") and not more and kind_of(path) == ".json")


def _document(path: Path) -> Iterator[Row | Problem]:
    """The records of an array, which may lie under a key such as "data"."""
    text = read_text(path)
    try:
        value = parse_json(text)
    except TipGuardError as error:
        raise TipGuardError(f"{path} {error}") from error
    for key in WRAPPERS:
        inner = fields_of(value).get(key)
        if isinstance(inner, list) and not _is_chat(inner):
            value = inner
    return _numbered(value if isinstance(value, list) and not _is_chat(value) else [value])


def read_records(path: Path) -> Iterator[Row | Problem]:
    """Each object of a JSON Lines file, or what is wrong with its line."""
    for number, line in read_lines(path):
        try:
            if line.strip() or len(line) > MAX_LINE:
                yield Row(number, _record(line))
        except TipGuardError as error:
            yield Problem(number, str(error))


def read_rows(
    path: Path,
    known: Collection[str],
    check: Callable[[list[str]], object],
    sheet: str | int | None = None,
) -> Iterator[Row | Problem]:
    """Each row of a table, or what is wrong with it. Titles above the header and empty rows are skipped.

    Args:
        known: the column names by which the header is found.
        check: called with the header, if the format has one, before any row. It raises to refuse the file.
        sheet: a workbook's sheet, by name or index.
    """
    kind = kind_of(path)
    if kind in UNREAD_FORMATS:
        raise TipGuardError(f"{path} is in a format that is not read. Save it as .csv, .xlsx or .jsonl.")
    if kind in JSON_LINES:
        return _document(path) if _is_document(path) else read_records(path)
    if kind == ".parquet":
        return _numbered(parquet(path))
    is_workbook = kind in (".xlsx", ".xlsm")
    grid = _sheet(path, known, sheet) if is_workbook else _delimited(path, known)
    return _under_header(path, grid, known, check, padded=is_workbook)
