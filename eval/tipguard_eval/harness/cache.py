"""Finished pieces of work, kept on disk under a hash of all that decided them."""

import hashlib
import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tipguard.errors import TipGuardError
from tipguard.files import cache_root

# Raise it when a change to the harness or to a peer's code alters what a cached run would give.
VERSION = 2
LOCK_WAIT_SECONDS = 60
_LIBRARIES = [version("torch"), version("transformers")]


def digest(*parts: Any) -> str:
    """The key for the work that these JSON values describe."""
    return hashlib.sha256(json.dumps([VERSION, _LIBRARIES, parts], sort_keys=True).encode()).hexdigest()


def file_for(key: str, suffix: str) -> Path:
    """Where to keep a piece of work that is a file."""
    return cache_root() / "eval" / f"{key}{suffix}"


@contextmanager
def _database() -> Iterator[sqlite3.Connection]:
    path = cache_root() / "eval.sqlite"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=LOCK_WAIT_SECONDS)) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS work (key TEXT PRIMARY KEY, value TEXT)")
            yield database
    except (OSError, sqlite3.Error) as error:
        raise TipGuardError(
            f"Cannot use the cache {path} ({error}). Delete it, or set TIPGUARD_CACHE to a writable folder."
        ) from error


def fetch(keys: Sequence[str]) -> dict[str, Any]:
    """The values of those keys that have one."""
    with _database() as database:
        query = "SELECT key, value FROM work WHERE key IN (SELECT value FROM json_each(?))"
        return {key: json.loads(value) for key, value in database.execute(query, [json.dumps(list(keys))])}


def store(values: dict[str, Any]) -> dict[str, Any]:
    """Keep all of `values` or none, and hand them back."""
    with _database() as database:
        rows = [(key, json.dumps(value)) for key, value in values.items()]
        database.executemany("INSERT OR REPLACE INTO work VALUES (?, ?)", rows)
    return values
