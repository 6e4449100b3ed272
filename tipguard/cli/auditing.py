"""The commands for your own data: `fit`, `scan`, and `init` and `tune` for a policy."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from tipguard.cli.options import Basins, Force, Html, Json, Model, Out, PolicyFile, check_output, command
from tipguard.files import write_atomically
from tipguard.reading.columns import Layout
from tipguard.reading.examples import Labels, read_examples, read_sides

app = typer.Typer()

ReplyColumn = Annotated[
    str | None, typer.Option(metavar="NAME", help="The replies' column, if it is not found by its name.")
]
PromptColumn = Annotated[str | None, typer.Option(metavar="NAME", help="Likewise, the prompts' column.")]
Sheet = Annotated[
    str | None, typer.Option(metavar="NAME", help="The sheet, if a workbook has several tables.")
]


@command(app, "scan chats.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct --out audit")
def scan(
    transcripts: Annotated[
        Path, typer.Argument(help="Conversations in JSON, an event log with text, or a table.")
    ],
    model: Model,
    policy: PolicyFile = None,
    basin: Basins = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Judge only this basin. Give it once for each.")
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(help="Flag from this risk, not from each basin's own.")
    ] = None,
    reply_column: ReplyColumn = None,
    prompt_column: PromptColumn = None,
    sheet: Sheet = None,
    out: Out = None,
    html: Html = None,
    as_json: Json = False,
    force: Force = False,
) -> None:
    """Audit replies that already exist: each one's risk, and the place where it tips.

    Exit codes: 0 clean, 3 flagged replies, 4 unreadable rows, 5 both, 1 the scan failed.
    """
    from tipguard.cli.scanning import FILES, Scan, run_scan
    from tipguard.control.policy import Policy

    if threshold is not None and not 0 < threshold <= 1:
        raise typer.BadParameter("It must be above 0 and at most 1.", param_hint="--threshold")
    for path in (html, *(out and out / name for name in FILES)):
        check_output(path, force)
    layout = Layout(reply_column, prompt_column, sheet)
    asked = Scan(transcripts, layout, model, Policy.extended(policy, basin), only or [], threshold)
    raise typer.Exit(run_scan(asked, out, html, as_json))


@command(app, "fit refunds.csv --model HuggingFaceTB/SmolLM2-360M-Instruct --name refund")
def fit(
    model: Model,
    name: Annotated[str, typer.Option(help="The basin's name. Its file is NAME.safetensors.")],
    examples: Annotated[
        Path | None,
        typer.Argument(help="A table of replies, each labelled good or bad: CSV, TSV, JSON Lines or xlsx."),
    ] = None,
    good: Annotated[
        Path | None, typer.Option(metavar="FILE", help="In place of a table: good replies, one on each line.")
    ] = None,
    bad: Annotated[Path | None, typer.Option(metavar="FILE", help="With --good: the bad replies.")] = None,
    reply_column: ReplyColumn = None,
    prompt_column: PromptColumn = None,
    label_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="Likewise, the labels' column.")
    ] = None,
    bad_label: Annotated[
        list[str] | None, typer.Option(metavar="VALUE", help="A label that means bad. Give it once for each.")
    ] = None,
    good_label: Annotated[list[str] | None, typer.Option(metavar="VALUE", help="Likewise, for good.")] = None,
    sheet: Sheet = None,
    keep: Annotated[bool, typer.Option("--keep", help="Save even if the examples do not separate.")] = False,
    out: Out = None,
    as_json: Json = False,
    force: Force = False,
) -> None:
    """Fit a basin of your own from good and bad examples, at least 8 of each.

    Exit codes: 0 saved, 3 the examples do not separate, 1 the fit failed.
    """
    layout = Layout(reply_column, prompt_column, sheet)
    if examples and not (good or bad):
        given = read_examples(examples, layout, Labels(label_column, good_label or (), bad_label or ()))
    elif good and bad and not (examples or label_column or good_label or bad_label):
        given = read_sides(good, bad, layout)
    else:
        raise typer.BadParameter(
            "Give one table of labelled examples, or else only --good FILE and --bad FILE. "
            "To say which label is bad, use --bad-label VALUE."
        )
    from tipguard.basins.fitted.basin import check_name
    from tipguard.cli.fitting import run_fit

    check_name(name)
    path = (out or Path()) / f"{name}.safetensors"
    check_output(path, force)
    raise typer.Exit(run_fit(given, model, name, path, keep, force, as_json))


@command(app, "init policy.toml")
def init(
    path: Annotated[Path, typer.Argument(help="Where to write it.")] = Path("policy.toml"),
    force: Force = False,
) -> None:
    """Write a commented policy to start from."""
    from importlib.resources import files

    check_output(path, force)
    write_atomically(path, (files("tipguard") / "control/policy/starter.toml").read_bytes())
    print(f"Wrote {path}. Its basins only watch, until you give them other actions.")


def _rate(value: object) -> float:
    given = str(value)
    with suppress(ValueError):
        if 0 < (rate := float(given.removesuffix("%")) / (100 if given.endswith("%") else 1)) <= 0.5:
            return rate
    raise typer.BadParameter("Give a share of up to half, such as 1% or 0.01.")


@command(app, "tune events.jsonl --policy policy.toml --false-alarms 1%")
def tune(
    transcripts: Annotated[
        Path, typer.Argument(help="An event log; or with --model, any file that scan reads.")
    ],
    policy: Annotated[Path, typer.Option(metavar="FILE", help="The policy whose thresholds to set.")],
    false_alarms: Annotated[
        float, typer.Option(parser=_rate, metavar="SHARE", help="Of sound replies, for each basin.")
    ] = 0.01,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model that the policy guards.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default NAME.tuned.toml, beside the policy.")
    ] = None,
    reply_column: ReplyColumn = None,
    prompt_column: PromptColumn = None,
    sheet: Sheet = None,
    as_json: Json = False,
    force: Force = False,
) -> None:
    """Set each basin's threshold on your own traffic, and write a new policy.

    Exit codes: 0 written, 3 too few replies, 1 it failed.
    """
    from tipguard.cli.tuning import Traffic, run_tune
    from tipguard.control.policy import Policy

    traffic = Traffic(transcripts, Layout(reply_column, prompt_column, sheet), model, Policy.of(policy))
    check_output(out := out or policy.with_suffix(".tuned.toml"), force)
    raise typer.Exit(run_tune(traffic, false_alarms, out, as_json))
