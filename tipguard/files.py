"""Where TipGuard keeps files, and how it writes them without losing any."""

import io
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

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


def _nameless_file(path: Path) -> IO[bytes]:
    """A file on the disk where `path` will be. It vanishes with the process, however that ends."""
    with _writing(path):
        if path.is_dir():
            raise TipGuardError(f"Cannot write {path}: it is a folder. Give a file's name.")
        return tempfile.TemporaryFile(dir=next(one for one in path.absolute().parents if one.exists()))


def check_writable(path: Path) -> None:
    """Raise if `path` could not be written. Call it before long work, so that the work is not wasted."""
    _nameless_file(path).close()


def _as_bytes(content: bytes | str) -> bytes:
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content


def _publish(path: Path, content: IO[bytes], mode: int = 0o666) -> None:
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(draft, "wb", opener=partial(os.open, mode=mode)) as file:
                content.seek(0)
                shutil.copyfileobj(content, file)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str, mode: int = 0o666) -> None:
    """Write `path` whole or not at all, making its folder if need be."""
    _publish(path, io.BytesIO(_as_bytes(content)), mode)


@contextmanager
def drafting(path: Path) -> Iterator[Callable[[bytes | str], None]]:
    """Gives a function that adds to the file, which appears only if the block ends without raising."""
    file = _nameless_file(path)

    def add(content: bytes | str) -> None:
        with _writing(path):
            file.write(_as_bytes(content))

    try:
        yield add
        _publish(path, file)
    finally:
        with suppress(OSError):  # a full disk, which has been reported
            file.close()
