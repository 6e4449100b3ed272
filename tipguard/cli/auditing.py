"""The commands for your own data: `fit` and `scan`."""

from pathlib import Path
from typing import Annotated

import typer

from tipguard.cli.options import Basins, Force, Json, Model, Out
from tipguard.files import refuse_existing
from tipguard.reading.columns import Layout

app = typer.Typer()

ReplyColumn = Annotated[
    str | None, typer.Option(metavar="NAME", help="The replies' column, if it is not found by its name.")
]
PromptColumn = Annotated[str | None, typer.Option(metavar="NAME", help="Likewise, the prompts' column.")]
Sheet = Annotated[
    str | None, typer.Option(metavar="NAME", help="The sheet, if a workbook has several tables.")
]


@app.command(
    epilog="Example: tipguard scan chats.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct --out audit"
)
def scan(
    transcripts: Annotated[
        Path, typer.Argument(help="Chat messages in JSON Lines, or a table of prompts and replies.")
    ],
    model: Model,
    basin: Basins = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Judge only this basin. Give it once for each.")
    ] = None,
    threshold: Annotated[float, typer.Option(help="Flag a reply from this risk, above 0 and up to 1.")] = 0.5,
    reply_column: ReplyColumn = None,
    prompt_column: PromptColumn = None,
    sheet: Sheet = None,
    out: Out = None,
    as_json: Json = False,
    force: Force = False,
) -> None:
    """Audit replies that already exist: each one's risk, and the place where it tips.

    Exit codes: 0 clean, 3 flagged replies, 4 unreadable rows, 5 both, 1 the scan failed.
    """
    from tipguard.cli.scanning import FILES, Scan, run_scan

    if not 0 < threshold <= 1:
        raise typer.BadParameter("It must be above 0 and at most 1.", param_hint="--threshold")
    if out is not None and not force:
        refuse_existing(*(out / name for name in FILES))
    layout = Layout(reply_column, prompt_column, sheet)
    raise typer.Exit(
        run_scan(Scan(transcripts, layout, model, basin or [], only or [], threshold), out, as_json)
    )
