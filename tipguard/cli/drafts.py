"""Writing a file a line at a time, so that it takes its name only when it is whole."""

import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tipguard.errors import TipGuardError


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
def drafting(path: Path) -> Iterator[Callable[[str], None]]:
    """Gives a function that adds a line. If the block raises, `path` is left as it was."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = draft.open("w", encoding="utf-8", errors="backslashreplace", newline="\n")

    def add(line: str) -> None:
        with _writing(path):
            print(line, file=file)

    try:
        yield add
        with _writing(path):
            file.close()
            draft.replace(path)
    finally:
        with suppress(OSError):
            file.close()
        draft.unlink(missing_ok=True)
