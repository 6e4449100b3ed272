"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Model = Annotated[str, typer.Option("--model", help="A Hugging Face model name, or a folder that holds one.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Out = Annotated[Path | None, typer.Option("--out", metavar="DIR", help="Write the result's files here.")]
Force = Annotated[bool, typer.Option("--force", help="Replace files that already exist.")]
