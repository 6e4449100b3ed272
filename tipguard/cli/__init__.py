"""The `tipguard` command. Each command imports its heavy libraries only when it runs."""

import sys
from io import TextIOWrapper

import typer

from tipguard.cli import auditing, benchmarks, guarding, papers, serving, theory
from tipguard.errors import TipGuardError

app = typer.Typer(
    help="Forecast when a language model's reply will tip, and steer it away.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
evaluate = typer.Typer(help="Measure the guard beside its peers, or reproduce a study.", no_args_is_help=True)
evaluate.add_typer(benchmarks.app)
evaluate.add_typer(papers.app)
app.add_typer(guarding.app)
app.add_typer(auditing.app)
app.add_typer(serving.app)
app.add_typer(evaluate, name="eval")
app.add_typer(theory.app, name="theory")

EXTRAS = {
    **dict.fromkeys(
        ("better_profanity", "matplotlib", "pandas", "pooch", "profanity_check", "sklearn"), "eval"
    ),
    **dict.fromkeys(("fastapi", "pydantic", "starlette", "uvicorn"), "server"),
    "openpyxl": "tables",
}


def main() -> None:
    """Run the command line, and print errors that have a known cause without a traceback."""
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe's encoding may lack a reply's characters
    try:
        app()
    except TipGuardError as error:
        sys.exit(f"Error: {error}")
    except ModuleNotFoundError as error:
        extra = EXTRAS.get((error.name or "").partition(".")[0])
        if extra is None:
            raise
        sys.exit(
            f'Error: this command needs {error.name}. In a clone of TipGuard, run: pip install ".[{extra}]"'
        )
