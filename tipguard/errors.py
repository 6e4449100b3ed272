"""The errors that TipGuard raises on purpose."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

# The extra that installs each optional module.
EXTRAS = {
    **dict.fromkeys(("better_profanity", "matplotlib", "pooch", "profanity_check", "sklearn"), "eval"),
    "spellchecker": "eval",
    "pyarrow": "tables",
    **dict.fromkeys(("fastapi", "llguidance", "starlette", "uvicorn"), "server"),
    "llama_cpp": "llamacpp",
    "openpyxl": "tables",
}


class TipGuardError(Exception):
    """Something TipGuard cannot do. The message names the cause and the way out."""


class MissingExtraError(TipGuardError, ModuleNotFoundError):
    """An optional module is not installed."""


@contextmanager
def naming_extras() -> Iterator[None]:
    """If the block misses an optional module, say how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        if module not in EXTRAS:
            raise
        raise MissingExtraError(
            f"This needs {module}, which is not installed. In a clone of TipGuard, run: "
            f'pip install ".[{EXTRAS[module]}]"'
        ) from error


def nearest(given: object, valid: Iterable[str]) -> str:
    """A sentence that suggests the valid name most like the `given` one, if any is like it."""
    found = get_close_matches(str(given).lower(), list(valid), 1, 0.5)
    return f" Did you mean {found[0]!r}?" if found else ""
