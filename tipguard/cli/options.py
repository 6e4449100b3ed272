"""Options and set-up that several commands share."""

import sys
from pathlib import Path
from typing import Annotated

import typer

Model = Annotated[str, typer.Option("--model", help="A Hugging Face model name, or a folder that holds one.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Out = Annotated[Path | None, typer.Option("--out", metavar="DIR", help="Write the result's files here.")]
Force = Annotated[bool, typer.Option("--force", help="Replace files that already exist.")]
Basins = Annotated[
    list[Path] | None,
    typer.Option("--basin", metavar="FILE", help="A basin from `tipguard fit`. Give it once for each."),
]


def quiet_transformers() -> None:
    """Keep its advice to programmers, and its bars when piped, out of a command's output."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
