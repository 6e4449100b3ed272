"""Users' files as text, whole or line by line. They are UTF-8, and gzipped if the name ends in .gz."""

import csv
import gzip
import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from tipguard.errors import TipGuardError

MAX_BYTES = 200_000_000  # of a file that is read whole
MAX_LINE = 20_000_000  # characters; a conversation may carry images
NOT_UTF8 = "is not UTF-8 text. Save it again as UTF-8."

_SURROGATE = re.compile("[\ud800-\udfff]")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the faults of opening and unpacking `path` into a message."""
    try:
        yield
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile, csv.Error) as error:
        cause = getattr(error, "strerror", None) or error
        raise TipGuardError(f"Cannot read {path}: {cause}. Check the path and the file's format.") from error


def refuse_large(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise TipGuardError(f"{path} holds over {MAX_BYTES // 10**6} MB. Give a part of it.")


def kind_of(path: Path) -> str:
    """The suffix that names the format, such as `.csv`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_damaged(text: str) -> bool:
    """Whether `text` holds half a character, or stands for bytes that were not UTF-8."""
    return not text.isascii() and _SURROGATE.search(text) is not None


def _open(path: Path) -> TextIO:
    """A bad byte becomes a surrogate, so that it spoils only its own line."""
    binary = gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # noqa: SIM115
    return io.TextIOWrapper(binary, "utf-8-sig", "surrogateescape")


def read_text(path: Path) -> str:
    with reading(path), _open(path) as file:
        text = file.read(MAX_BYTES + 1)
    refuse_large(path, len(text))
    if is_damaged(text):
        raise TipGuardError(f"{path} {NOT_UTF8}")
    return text


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line, with its number and its line break. One over MAX_LINE is cut just past that length."""
    with reading(path), _open(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            yield number, line
            while len(line) > MAX_LINE and not line.endswith("\n"):
                line = file.readline(MAX_LINE + 1)


def parse_json(text: str) -> Any:
    """The message of its error reads on from the name of a file or line."""
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if error.lineno > 1 else ""
        cause = f"{error.msg.removesuffix(' at')} at {line}character {error.colno}"
        raise TipGuardError(f"is not valid JSON: {cause}. Correct it.") from error
    except (ValueError, RecursionError) as error:
        raise TipGuardError("holds JSON that is nested too deeply, or a huge number. Simplify it.") from error
