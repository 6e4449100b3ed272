"""The `serve` command."""

import typer

app = typer.Typer()
