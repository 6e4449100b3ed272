"""The progress bar for long work. It goes to standard error, so that piped results stay clean."""

from rich.console import Console
from rich.progress import Progress


def progress_bar() -> Progress:
    """A bar to use in a `with` block. Off a terminal it prints one line, when the work ends."""
    return Progress(console=Console(stderr=True), redirect_stdout=False, redirect_stderr=False)
