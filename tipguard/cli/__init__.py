"""The `tipguard` command. Each command imports its heavy libraries only when it runs."""

import sys
from io import TextIOWrapper
from typing import Annotated

import typer

from tipguard.cli import auditing, benchmarks, guarding, papers, serving, theory
from tipguard.cli.options import example
from tipguard.errors import TipGuardError, naming_extras

app = typer.Typer(
    help="Forecast when a language model's reply will tip, and steer it away.",
    epilog=example("demo"),
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # plain help takes half the time, and leaves an example on one line to copy
    context_settings={"help_option_names": ["-h", "--help"]},
)
evaluate = typer.Typer(
    help="Measure the guard beside its peers, or reproduce a study.",
    epilog=example("eval loops --quick"),
    no_args_is_help=True,
)
evaluate.add_typer(benchmarks.app)
evaluate.add_typer(papers.app)
app.add_typer(guarding.app)
app.add_typer(auditing.app)
app.add_typer(serving.app)
app.add_typer(evaluate, name="eval")
app.add_typer(theory.app, name="theory")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"tipguard {version('tipguard')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    context.call_on_close(sys.stdout.flush)  # typer is quiet about a closed pipe, and Python's exit is not


def main() -> None:
    """Run the command line, and print errors that have a known cause without a traceback."""
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe's encoding may lack a reply's characters
    try:
        with naming_extras():
            app()
    except TipGuardError as error:
        sys.exit(f"Error: {error}")
