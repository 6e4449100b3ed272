"""Handing a reproduction's result to the user: a summary or JSON on screen, and files under --out."""

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from tipguard_eval.outputs import Outputs, to_json

type Result = dict[str, Any]


class Delivery:
    """Make it before the work, so that a bad --out or a missing matplotlib fails at once.

    `figures` maps each file's stem to a function of the result that returns a figure, or None to skip it.
    """

    def __init__(
        self, name: str, figures: Mapping[str, Callable[[Result], Any]], out: Path | None, force: bool
    ) -> None:
        self.data_file = f"{name}.json"
        self.figures = {f"{stem}.png": draw for stem, draw in figures.items()}
        self.outputs = Outputs(out, [self.data_file, *self.figures], force)
        if out:
            import_module("matplotlib")

    def deliver(self, result: Result, summarise: Callable[[Result], list[str]], as_json: bool) -> None:
        """Print first and write the data next, so that a failure further on loses as little as it can."""
        text = to_json(result) if as_json else "\n".join(summarise(result))
        encoding = sys.stdout.encoding or "utf-8"
        # A pipe on Windows may not take β or T′.
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
        if self.outputs.folder is None:
            print("Pass --out DIR to write the figures and the data.", file=sys.stderr)
            return
        self.outputs.write(self.data_file, result)
        written = [self.data_file]
        for name, draw in self.figures.items():
            if figure := draw(result):
                self.outputs.write(name, figure)
                written.append(name)
        print(f"Wrote to {self.outputs.folder}: {', '.join(written)}", file=sys.stderr)
