"""An SQLite index of event logs. It follows them as they grow, and forgets what rotation has deleted."""

import hashlib
import json
import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from tipguard.errors import TipGuardError
from tipguard.monitor.eventlog import files_of, parse_entry
from tipguard.monitor.reply import Entry
from tipguard_server.dashboard.summary import searched, summarise

KEPT = 500  # replies, where there is no log
BATCH = 500  # lines read at once, while the page waits
LAYOUT = 1  # of the tables, and part of the file's name
_TABLES = """
PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS files (file INTEGER PRIMARY KEY, key TEXT UNIQUE, done INT, skipped INT);
CREATE TABLE IF NOT EXISTS replies (
    n INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT, time INT, conversation TEXT, outcome INT, basins TEXT,
    severity REAL, delivered REAL, excerpt TEXT, withdrawn INT, file INT, place INT, entry TEXT
);
CREATE INDEX IF NOT EXISTS by_id ON replies (id);
CREATE INDEX IF NOT EXISTS by_file ON replies (file);
CREATE INDEX IF NOT EXISTS by_time ON replies (time, outcome, basins);
CREATE INDEX IF NOT EXISTS by_severity ON replies (severity, time, outcome, basins);
CREATE INDEX IF NOT EXISTS by_conversation ON replies (conversation, time);
CREATE VIRTUAL TABLE IF NOT EXISTS texts USING fts5(text, tokenize = trigram);
CREATE TABLE IF NOT EXISTS tally (
    time INT, outcome INT, basins TEXT, count INT, PRIMARY KEY (time, outcome, basins)
) WITHOUT ROWID;
CREATE TRIGGER IF NOT EXISTS counted AFTER INSERT ON replies BEGIN
    INSERT INTO tally VALUES (new.time / 60000 * 60000, new.outcome, new.basins, 1)
    ON CONFLICT DO UPDATE SET count = count + 1;
END;
CREATE TRIGGER IF NOT EXISTS forgotten AFTER DELETE ON replies BEGIN
    UPDATE tally SET count = count - 1
    WHERE (time, outcome, basins) = (old.time / 60000 * 60000, old.outcome, old.basins);
    DELETE FROM tally WHERE time = old.time / 60000 * 60000 AND count = 0;
    DELETE FROM texts WHERE rowid = old.n;
END;
CREATE TEMP TABLE marks (id TEXT PRIMARY KEY, label TEXT);
"""


def _place(logs: Sequence[Path]) -> str:
    """Beside the first log, and as private as one that holds text. Failing that, a temporary file."""
    if not logs:
        return ":memory:"
    others = f"-{hashlib.sha256(repr(logs).encode()).hexdigest()[:8]}" * (len(logs) > 1)
    path = f"{logs[0]}.index{LAYOUT}{others}"
    with suppress(OSError):
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        return path
    return ""


def _key(file: IO[bytes]) -> str | None:
    """Rotation renames a file, so it is known by its first line."""
    first = file.readline()
    return hashlib.sha256(first).hexdigest() if first.endswith(b"\n") else None


def _storable(value: object) -> object:
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


class Index:
    """Safe in any thread. With no logs it is a monitor's sink, and holds the last replies itself.

    Attributes:
        unread: the bytes of the logs that are not yet in it.
    """

    def __init__(self, logs: Sequence[Path]) -> None:
        self.logs, self.unread = [log.expanduser().resolve() for log in logs], 0
        self._lock, self._paths = threading.RLock(), dict[int, tuple[Path, Path]]()
        self._database = sqlite3.connect(
            place := _place(self.logs), timeout=60, autocommit=True, check_same_thread=False
        )
        self._database.row_factory = sqlite3.Row
        try:
            self._database.executescript(_TABLES)
        except sqlite3.DatabaseError as error:
            raise TipGuardError(f"Cannot open {place}: {error}. Delete it, and it is made again.") from error

    @contextmanager
    def connected(self, writing: bool = False) -> Iterator[sqlite3.Connection]:
        with self._lock:
            self._database.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
            try:
                yield self._database
            except BaseException:
                self._database.execute("ROLLBACK")
                raise
            self._database.execute("COMMIT")

    def _insert(self, entry: Entry, file: int | None, place: int, whole: str | None) -> int:
        values, text = [*map(_storable, summarise(entry)), file, place, whole], _storable(searched(entry))
        row = self._database.execute(
            f"INSERT INTO replies VALUES (NULL{', ?' * len(values)})", values
        ).lastrowid
        if text:
            self._database.execute("INSERT INTO texts (rowid, text) VALUES (?, ?)", (row, text))
        return row or 0

    def __call__(self, entry: Entry) -> None:
        with self.connected(writing=True) as database:
            last = self._insert(entry, None, 0, json.dumps(entry))
            database.execute("DELETE FROM replies WHERE n <= ?", [last - KEPT])

    def _read(self, file: IO[bytes], known: sqlite3.Row, most: int) -> int:
        """Take in at most so many new lines of a file, and return how many there were."""
        place, skipped, count = file.seek(known["done"]), 0, 0
        while count < most and (line := file.readline()).endswith(b"\n"):
            try:
                if (entry := parse_entry(line, "")) is not None:
                    self._insert(entry, known["file"], place, None)
            except (
                TipGuardError,
                LookupError,
                TypeError,
                ValueError,
                AttributeError,
                sqlite3.ProgrammingError,
            ):
                skipped += 1
            place, count = place + len(line), count + 1
        if count:
            change = "UPDATE files SET done = ?, skipped = skipped + ? WHERE file = ?"
            self._database.execute(change, (place, skipped, known["file"]))
        self.unread += (os.fstat(file.fileno()).st_size - place) * (count == most)
        return count

    def catch_up(self) -> bool:
        """Read one batch of new lines, from the newest files first. True if more are waiting."""
        if not self.logs:
            return False
        with suppress(OSError), self.connected(writing=True) as database:  # a rotation is under way
            paths, left, self.unread = dict[int, tuple[Path, Path]](), BATCH, 0
            listed = [(log, path) for log in self.logs for path in reversed(files_of(log))]
            for log, path in listed:
                with path.open("rb") as file:
                    if (key := _key(file)) is not None:
                        database.execute("INSERT OR IGNORE INTO files VALUES (NULL, ?, 0, 0)", [key])
                        known = database.execute("SELECT * FROM files WHERE key = ?", [key]).fetchone()
                        paths[known["file"]] = log, path
                        left -= self._read(file, known, left)
            for (gone,) in database.execute("SELECT file FROM files").fetchall():
                if gone not in paths:
                    database.execute("DELETE FROM replies WHERE file = ?", [gone])
                    database.execute("DELETE FROM files WHERE file = ?", [gone])
            self._paths = paths
        return self.unread > 0

    def find(self, id_: str) -> tuple[Entry, Path | None] | None:
        """The latest entry of that name, and its log."""
        with self._lock:
            self.catch_up()
            query = "SELECT file, place, entry FROM replies WHERE id = ? ORDER BY time DESC"
            if (row := self._database.execute(query, [id_]).fetchone()) is None:
                return None
            if row["entry"] is not None:
                return json.loads(row["entry"]), None
            with suppress(OSError, ValueError, KeyError):
                log, path = self._paths[row["file"]]
                with path.open("rb") as file:
                    file.seek(row["place"])
                    return (entry, log) if str((entry := json.loads(file.readline()))["id"]) == id_ else None
        return None

    def close(self) -> None:
        with self._lock:
            self._database.close()
