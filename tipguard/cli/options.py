"""Options and set-up that several commands share."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from tipguard.files import check_writable, refuse_existing

Dtype = Literal["float32", "bfloat16", "float16"]

_MODEL = "A Hugging Face model name, or a folder that holds one."
Model = Annotated[str, typer.Option("--model", metavar="NAME", help=_MODEL)]
ModelArgument = Annotated[str, typer.Argument(help=_MODEL)]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Out = Annotated[Path | None, typer.Option("--out", metavar="DIR", help="Write the result's files here.")]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write one self-contained page.")]
Force = Annotated[bool, typer.Option("--force", help="Replace files that already exist.")]
Strength = Annotated[
    float | None, typer.Option(min=0, help="How early the guard steers; 1, or the policy's.")
]
PolicyFile = Annotated[
    Path | None, typer.Option("--policy", metavar="FILE", help="The basins and their actions, in TOML.")
]
_BASIN = "Add a built-in basin, or a file from `tipguard fit`. Give it once for each."
Basins = Annotated[list[str] | None, typer.Option("--basin", metavar="NAME|FILE", help=_BASIN)]


def example(words: str) -> str:
    """The end of a help page. A paragraph that starts with a backspace is not wrapped."""
    return f"\b\nExample:\n  tipguard {words}"


def command[Command: Callable[..., None]](
    app: typer.Typer, words: str, about: str | None = None
) -> Callable[[Command], Command]:
    """Add the command that the example `words` runs. Its help is `about`, or else the docstring."""
    name = words.removeprefix("eval ").removeprefix("theory ").split()[0]

    def add(function: Command) -> Command:
        text = about or function.__doc__ or ""
        summary = text.partition("\n\n")[0]  # typer would cut it to one line
        return app.command(name, help=text, short_help=summary, epilog=example(words))(function)

    return add


def check_output(path: Path | None, force: bool) -> None:
    """Raise if `path` may not or could not be written, before the work and not after it."""
    if path is not None:
        if not force:
            refuse_existing(path)
        check_writable(path)


def quiet_transformers() -> None:
    """Keep its advice to programmers, and its bars when piped, out of a command's output."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()


def load_quietly(name: str, dtype: Dtype | None = None) -> tuple[Any, Any]:
    """A model and its tokenizer."""
    import torch

    from tipguard.hf.loading import load_model

    quiet_transformers()
    return load_model(name, dtype and getattr(torch, dtype))
