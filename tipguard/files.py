"""Where TipGuard keeps files, and how it writes them without losing any."""

import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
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


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TipGuardError(f"Cannot write {path}: {error.strerror}. Choose a writable place.") from error


def check_writable(path: Path) -> None:
    """Raise if `path` could not be written. Call it before long work, so that the work is not wasted."""
    with _writing(path):
        tempfile.TemporaryFile(dir=next(one for one in path.absolute().parents if one.exists())).close()


@contextmanager
def drafting(path: Path) -> Iterator[Callable[[bytes | str], None]]:
    """Gives a function that adds to the file, which takes its name only if the block ends without raising."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = draft.open("wb")

    def add(content: bytes | str) -> None:
        with _writing(path):
            file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)

    try:
        yield add
        with _writing(path):
            file.close()
            draft.replace(path)
    finally:
        with suppress(OSError):
            file.close()
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str) -> None:
    """Write `path` whole or not at all, making its folder if need be."""
    with drafting(path) as add:
        add(content)
