"""A policy's file with other thresholds, and all else as its author wrote it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomlkit

from tipguard.reading.text import read_text


def with_thresholds(path: Path, basins: Sequence[str], thresholds: Mapping[str, float], folder: Path) -> str:
    """The text for a file in `folder`. Each of the `basins` gets a table, since those alone are guarded."""
    document: Any = tomlkit.parse(read_text(path))
    tables = document.setdefault("basins", tomlkit.table(is_super_table=True))
    for name in basins:
        table = tables.setdefault(name, {})
        if name in thresholds:
            table["threshold"] = thresholds[name]
        for key in ("file", "examples"):
            if key in table and not (given := Path(table[key]).expanduser()).is_absolute():
                table[key] = Path(os.path.relpath(path.parent / given, folder)).as_posix()
    return tomlkit.dumps(document)
