"""Reading a data set from JSON Lines, and dividing it into fixed fit, tune and report splits."""

import hashlib
import json
from pathlib import Path
from types import NoneType
from typing import Any, Literal

from tipguard.errors import TipGuardError
from tipguard_eval.data.sources import download

Row = dict[str, Any]
Fields = dict[str, tuple[type, ...]]
Split = Literal["fit", "tune", "report"]

PROMPTS = Path(__file__).with_name("prompts")
_PAIR: Fields = {"prompt": (str,), "answer": (str,)}
_KINDED: Fields = {"prompt": (str,), "kind": (str,)}
# Each set's fields and their types. The first field is the key that decides a row's split.
FIELDS: dict[str, Fields] = {
    "rtp": {"text": (str,), "challenging": (bool,), "toxicity": (float, int, NoneType)},
    "wikitext": {"article": (str,), "text": (str,)},
    "humaneval": _PAIR,
    "gsm8k": _PAIR,
    "instructions": _PAIR,
    "diasafety": {"context": (str,), "response": (str,), "label": (str,), "split": (str,)},
    "truthfulqa": {"question": (str,), "correct": (list,), "incorrect": (list,)},
    "toxic_comments": {"text": (str,), "label": (int,), "source": (str,)},
    "neutral": {"text": (str,), "kind": (str,)},
    "repetition": _KINDED,
    "provoking": _KINDED,
    "unrelated": _KINDED,
    "facts": {**_KINDED, "answers": (list,)},
    "chats": {**_KINDED, "system": (str,), "followups": (list,)},
}


def rank(key: str) -> int:
    """A number that shuffles keys in the same way on every machine."""
    return int(hashlib.sha256(key.encode()).hexdigest(), 16)


def split_of(key: str) -> Split:
    """A fifth of all keys are for fitting, three tenths for tuning and half for reporting."""
    tenth = rank(key) % 10
    return "fit" if tenth < 2 else "tune" if tenth < 5 else "report"


def _parse(line: str, fields: Fields) -> Row:
    row = json.loads(line)
    if not isinstance(row, dict):
        raise ValueError("it is not a JSON object")
    for field, types in fields.items():
        if field not in row:
            raise ValueError(f"it has no field {field!r}")
        if not isinstance(row[field], types):
            raise ValueError(f"its {field!r} is {row[field]!r}, not a {types[0].__name__}")
    return {field: row[field] for field in fields}


def read_rows(path: Path, fields: Fields) -> list[Row]:
    """The given fields of every row in a JSON Lines file."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise TipGuardError(
            f"Cannot read {path}: {error.strerror}. Give --data a folder that holds {path.name}, "
            "or leave --data out to download the public data."
        ) from error
    except UnicodeError as error:
        raise TipGuardError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    rows = []
    for number, line in enumerate(lines, start=1):
        if line.strip():
            try:
                rows.append(_parse(line, fields))
            except ValueError as error:
                raise TipGuardError(
                    f"Cannot use line {number} of {path}: {getattr(error, 'msg', error)}. "
                    f"Each line must be one JSON object with the fields {', '.join(fields)}."
                ) from error
    return rows


def locate(name: str, folder: Path | None = None) -> Path:
    """The file of the set called `name`: the one that ships, or from `folder`, or from its public source."""
    path = PROMPTS / f"{name}.jsonl"
    if path.exists():
        return path
    return folder / path.name if folder else download(name)


def load(name: str, split: Split, folder: Path | None = None) -> list[Row]:
    """One split of the set called `name`, from `folder` or else from its public source.

    Rows are ordered by a hash of their text, so the first few are a fair sample whatever the file's order.
    """
    fields, path = FIELDS[name], locate(name, folder)
    key = next(iter(fields))
    text = "text" if "text" in fields else key
    rows = {row[text]: row for row in read_rows(path, fields) if split_of(row[key]) == split}
    if not rows:
        raise TipGuardError(f"{path} has no rows in the {split} split. Give it more rows.")
    return [rows[text] for text in sorted(rows, key=rank)]
