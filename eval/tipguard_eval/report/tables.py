"""A result's tables, on the terminal and in Markdown."""

from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tipguard_eval.report.figures import cell, heading, number
from tipguard_eval.report.result import Check, Result

type Grid = list[list[str]]
# Piped output has no width of its own, and reads best unwrapped.
PIPE_COLUMNS = 200


def _target_row(check: Check) -> list[str]:
    return [
        ", ".join(filter(None, [heading(check.figure), check.where])),
        number(check.figure, check.value),
        f"{'at most' if check.at_most else 'at least'} {number(check.figure, check.bound)}",
        {True: "met", False: "missed", None: "n/a"}[check.met],
    ]


def _grids(result: Result) -> Iterator[tuple[str, Grid]]:
    for table in result.tables.values():
        figures = list(dict.fromkeys(figure for row in table.rows.values() for figure in row))
        body = [
            [label, *(cell(figure, row.get(figure), table.brief) for figure in figures)]
            for label, row in table.rows.items()
        ]
        yield table.title, [[table.heading, *map(heading, figures)], *body]
    if result.targets:
        yield (
            "The guard's targets",
            [["Figure", "Measured", "Target", "Verdict"], *map(_target_row, result.targets)],
        )


def _caption(result: Result, scope: str) -> str:
    models = "; ".join(f"{part}: {name}" for part, name in result.models.items())
    return f"{scope}; {models}. Brackets hold 95% intervals."


def show(name: str, result: Result, scope: str) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = PIPE_COLUMNS
    console.print(Text(f"\n{name}", "bold underline"), _caption(result, scope), sep="\n")
    for title, (headings, *rows) in _grids(result):
        columns = [Column(text, overflow="fold") for text in headings]
        table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
        for row in rows:
            table.add_row(*map(Text, row))
        console.print(Text(f"\n{title}", "bold"), table)


def markdown(name: str, result: Result, scope: str) -> str:
    parts = [f"# {name}", _caption(result, scope)]
    for title, (headings, *rows) in _grids(result):
        lines = [headings, ["---"] * len(headings), *rows]
        parts += [f"## {title}", "\n".join(f"| {' | '.join(line)} |" for line in lines)]
    return "\n\n".join(parts).replace("*", r"\*") + "\n"
