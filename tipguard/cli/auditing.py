"""The commands for your own data: `fit` and `scan`."""

import typer

app = typer.Typer()
