"""Where TipGuard keeps files, and how it writes them without losing any."""

import os
import uuid
from pathlib import Path

from platformdirs import user_cache_path

from tipguard.errors import TipGuardError


def cache_root() -> Path:
    """The folder named by `TIPGUARD_CACHE`, or else the user's cache folder."""
    return Path(os.environ.get("TIPGUARD_CACHE") or user_cache_path("tipguard")).expanduser()


def refuse_existing(*paths: Path) -> None:
    """Raise if any path is taken. Call it before long work, so that the work is not wasted."""
    for path in paths:
        if path.exists():
            raise TipGuardError(f"{path} already exists. Choose another path, or pass --force to replace it.")


def write_atomically(path: Path, content: bytes | str) -> None:
    """Write `path` whole or not at all, making its folder if need be."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(content.encode() if isinstance(content, str) else content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise TipGuardError(f"Cannot write {path}: {error.strerror}. Choose a writable place.") from error
