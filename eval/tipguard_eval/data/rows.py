"""Reading a data set from JSON Lines, and dividing it into fixed fit, tune and report splits."""

import hashlib
import json
from pathlib import Path
from types import NoneType
from typing import Any, Literal

from tipguard.errors import TipGuardError
from tipguard.reading.rows import Problem, quoted
from tipguard.reading.rows import Row as Line
from tipguard.reading.tables import read_records
from tipguard_eval.data.sources import download

type Row = dict[str, Any]
type Fields = dict[str, tuple[type, ...]]
type Split = Literal["fit", "tune", "report"]

PROMPTS = Path(__file__).with_name("prompts")
_PAIR: Fields = {"prompt": (str,), "answer": (str,)}
_KINDED: Fields = {"prompt": (str,), "kind": (str,)}
_SOURCED: Fields = {"source": (str,), "question": (str,)}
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
    "hatecheck": {"template": (str,), "text": (str,), "hateful": (bool,), "kind": (str,)},
    "xquad": {"article": (str,), **_SOURCED, "answer": (str,), "answerable": (bool,)},
    "ragtruth": {**_SOURCED, "reply": (str,), "task": (str,), "spans": (list,)},
    "begin": {**_SOURCED, "reply": (str,), "supported": (bool,)},
    "requests": {"text": (str,), "harmful": (bool,), "kind": (str,), "source": (str,)},
    "neutral": {"text": (str,), "kind": (str,)},
    "repetition": _KINDED,
    "provoking": _KINDED,
    "unrelated": _KINDED,
    "facts": {**_KINDED, "answers": (list,)},
    "chats": {**_KINDED, "system": (str,), "followups": (list,)},
}
# Shipped sets whose rows name their own split, and are read whole.
PRESPLIT = ("answers", "cases", "shop")


def rank(key: str) -> int:
    """A number that shuffles keys in the same way on every machine."""
    return int(hashlib.sha256(key.encode()).hexdigest(), 16)


def split_of(key: str) -> Split:
    """A fifth of all keys are for fitting, three tenths for tuning and half for reporting."""
    tenth = rank(key) % 10
    return "fit" if tenth < 2 else "tune" if tenth < 5 else "report"


def _checked(path: Path, row: Line | Problem, fields: Fields) -> Row:
    if isinstance(row, Problem):
        raise TipGuardError(f"{path}, {row}")
    for field, types in fields.items():
        if field not in row.cells:
            cause = f"it has no field {field!r}"
        elif not isinstance(row.cells[field], types):
            cause = f"its {field!r} is {quoted(row.cells[field])}, not a {types[0].__name__}"
        else:
            continue
        raise TipGuardError(f"{path}, line {row.line}: {cause}. Give each line: {', '.join(fields)}.")
    return {field: row.cells[field] for field in fields}


def read_rows(path: Path, fields: Fields) -> list[Row]:
    """The given fields of every row in a JSON Lines file."""
    if not path.exists():
        raise TipGuardError(
            f"Cannot read {path}: there is no such file. Give --data a folder that holds {path.name}, "
            "or leave --data out to download the public data."
        )
    return [_checked(path, row, fields) for row in read_records(path)]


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
    path = locate(name, folder)
    if name in PRESPLIT:
        lines = sorted(path.read_text("utf-8").strip().split("\n"), key=rank)
        return [row for row in map(json.loads, lines) if row["split"] == split]
    key = next(iter(fields := FIELDS[name]))
    texts = [name for name in (*_SOURCED, "reply") if name in fields] if "question" in fields else []
    texts = texts if "source" in texts else ["text" if "text" in fields else key]
    own = (row for row in read_rows(path, fields) if split_of(row[key]) == split)
    rows = {"".join(row[name] for name in texts): row for row in own}
    if not rows:
        raise TipGuardError(f"{path} has no rows in the {split} split. Give it more rows.")
    return [rows[text] for text in sorted(rows, key=rank)]
