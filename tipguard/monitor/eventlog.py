"""The event log: one JSON line for each reply, in files that rotate."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path

from filelock import FileLock

from tipguard.errors import TipGuardError
from tipguard.monitor.reply import VERSION, Entry

OPENING = b'{"version":1,"id":'  # how every line begins, but for the number
OPENING_BYTES = 64  # enough to hold it
LOCK_SECONDS = 10.0  # that a writer waits for another process before it gives a line up


def _begins_an_entry(line: bytes) -> bool:
    """Whether the line starts as an entry does, as far as it goes. A blank one does."""
    return OPENING.startswith(re.sub(rb"\d+", b"1", line.strip()[:OPENING_BYTES])[: len(OPENING)])


def _rotated(path: Path) -> dict[int, Path]:
    """`events.jsonl.1` and the rest by number, oldest first."""
    prefix = f"{path.name}."
    found = {file.name[len(prefix) :]: file for file in path.parent.iterdir() if file.name.startswith(prefix)}
    return dict(sorted(((int(end), file) for end, file in found.items() if end.isdecimal()), reverse=True))


def is_stream(path: Path) -> bool:
    return path.parent == Path("/dev") or path.is_fifo() or path.is_char_device()


class EventLog:
    """Appends entries to `path`. A lock file beside it lets several processes share the path.

    A pipe or a device, such as `/dev/stdout`, is written to and never rotated.
    """

    def __init__(self, path: Path, max_bytes: int, backups: int, private: bool) -> None:
        self._path, self._max_bytes, self._backups = path.expanduser().absolute(), max_bytes, backups
        self._opener = partial(os.open, mode=0o600 if private else 0o666)
        try:
            self._is_stream = is_stream(self._path)
            if not self._is_stream:
                self._path = self._path.resolve()  # rotate a link's target, not the link
                self._check()
        except OSError as error:
            raise TipGuardError(
                f"Cannot write the event log {path}: {error.strerror}. Choose a writable file."
            ) from error

    def _check(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with open(self._path, "a+b", opener=self._opener) as file:
            file.seek(0)
            if (first := file.readline(OPENING_BYTES)).isspace() or not _begins_an_entry(first):
                raise TipGuardError(
                    f"{self._path} is not an event log, and rotation would delete it. Choose another path."
                )

    def __call__(self, entry: Entry) -> None:
        line = json.dumps(entry, separators=(",", ":"), allow_nan=False).encode() + b"\n"
        with nullcontext() if self._is_stream else FileLock(f"{self._path}.lock", timeout=LOCK_SECONDS):
            if not self._is_stream:
                line = self._make_room(len(line)) + line
            with open(self._path, "ab", opener=self._opener) as file:
                file.write(line)

    def _make_room(self, needed: int) -> bytes:
        """Rotate a full file. Returns the line break that a torn last line lacks, if there is one."""
        size = self._path.stat().st_size if self._path.exists() else 0
        if size == 0:
            return b""
        if size + needed > self._max_bytes:
            self._rotate()
            return b""
        with self._path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            return b"" if file.read() == b"\n" else b"\n"

    def _rotate(self) -> None:
        for number, file in {**_rotated(self._path), 0: self._path}.items():
            if number < self._backups:
                file.replace(f"{self._path}.{number + 1}")


def files_of(log: Path) -> list[Path]:
    """Those that hold a log's entries now, oldest first."""
    return [*_rotated(log).values(), *[log] * log.exists()]


def is_log(path: Path) -> bool:
    """Whether it begins as an event log does. One that is missing is an error."""
    try:
        with (files_of(path) or [path])[0].open("rb") as file:
            return _begins_an_entry(file.readline(OPENING_BYTES))
    except OSError as error:
        raise TipGuardError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_log(path: str | os.PathLike[str]) -> Iterator[Entry]:
    """Each entry of an event log, oldest first, rotated files included.

    A line that a crash or a full disk cut short is skipped. Any other line that is no entry is an error.
    """
    path = Path(path).expanduser().resolve()
    with ExitStack() as stack:
        try:  # open them all now, so that a rotation while we read moves none from under us
            files = [stack.enter_context(name.open("rb")) for name in files_of(path) or [path]]
        except OSError as error:
            raise TipGuardError(
                f"Cannot read the event log {path}: {error.strerror}. Give the path that the monitor wrote."
            ) from error
        for file in files:
            for number, line in enumerate(file, 1):
                if (entry := parse_entry(line, f"Line {number} of {file.name}")) is not None:
                    yield entry


def parse_entry(line: bytes, place: str) -> Entry | None:
    """None for a line that was cut short."""
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError) as error:
        if _begins_an_entry(line) and not str(error).startswith("Extra data"):
            return None
        entry = None
    if not isinstance(entry, dict) or not isinstance(entry.get("version"), int):
        raise TipGuardError(f"{place} is not an event log's entry. Give the path that the monitor wrote.")
    if entry["version"] > VERSION:
        raise TipGuardError(
            f"{place} is in version {entry['version']} of the event log's format, and this TipGuard reads "
            f"up to version {VERSION}. Upgrade TipGuard."
        )
    return entry
