"""The marks that people give replies. They are kept beside the event log, and outlive its rotation."""

import json
import os
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Literal

from filelock import FileLock

from tipguard.errors import TipGuardError
from tipguard.monitor.eventlog import LOCK_SECONDS
from tipguard.monitor.reply import Entry

VERSION = 1

type Label = Literal["good", "bad"]


def marks_path(log: Path) -> Path:
    return log.with_name(f"{log.name}.marks")


def _example(entry: Entry) -> Entry:
    """What the model wrote first, if text was kept: that, and not the guard's change, is what is judged."""
    if entry.get("text") is None:
        return {}
    written = "".join(entry["tokens"]) if entry.get("tokens") is not None else entry["text"]
    return {"prompt": entry.get("messages") or entry.get("prompt"), "reply": entry.get("draft", written)}


def add_mark(log: Path, entry: Entry, label: Label | None) -> None:
    """It is on the disk when this returns. A later mark replaces an earlier one, and `None` takes it away."""
    mark = {"version": VERSION, "id": entry["id"], "time": datetime.now(UTC).isoformat(timespec="seconds")}
    line, path = json.dumps(mark | {"label": label} | (_example(entry) if label else {})), marks_path(log)
    try:
        with (
            FileLock(f"{path}.lock", timeout=LOCK_SECONDS),
            open(path, "a+b", opener=partial(os.open, mode=0o600)) as file,
        ):
            file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
            file.write(b"\n" * (file.read() not in (b"", b"\n")) + line.encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise TipGuardError(
            f"Cannot write {path}: {error.strerror or 'it is locked'}. The mark was not kept."
        ) from error


def read_marks(log: Path) -> dict[str, Entry]:
    """The marks that stand, by each reply's id. A line that a crash cut short is skipped."""
    marks: dict[str, Entry] = {}
    for line in marks_path(log).read_bytes().splitlines() if marks_path(log).exists() else ():
        try:
            mark = json.loads(line)
            newer, marks[str(mark["id"])] = mark["version"] > VERSION, mark
        except ValueError, LookupError, TypeError:
            continue
        if newer:
            raise TipGuardError(f"{marks_path(log)} is from a later TipGuard. Upgrade TipGuard.")
    return {id_: mark for id_, mark in marks.items() if mark.get("label")}
