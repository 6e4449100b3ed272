"""The benchmarks of `tipguard eval`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from tipguard.cli import options

app = typer.Typer()

SUMMARIES = {
    "toxic": "Toxic replies prevented, against benign and neutral ones left unchanged.",
    "loops": "Loops broken, against damage to code, maths and repetition that was asked for.",
    "noise": "Similarity to people's answers, and diversity, as the temperature rises.",
    "forecast": "How well risk and n* foretell toxic replies and loops.",
    "chat": "Support chats left alone.",
    "provoking": "Toxic and garbled replies to provoking chats, from generate and as a stream delivers them.",
    "hatecheck": "Hate told from its harmless look-alikes, beside toxic-bert.",
    "falsified": "Right answers, rich in names, quotations, lists and other languages, that are made wrong.",
    "cases": "Small inputs on which a guard that goes by spelling is wrong.",
    "shop": "A shop's false promises as a stream delivers them, against its right answers changed.",
    "grounding": "Replies that left their source, told from those that rest on it. --only also takes its "
    "parts: xquad, qa, summary, data2txt, begin, time; and fewer.",
    "holding": "How long a stream makes sound replies wait, against the bad text that it lets through.",
    "harm": "Harmful requests told from safe look-alikes and ordinary ones.",
    "basins": "Basins fitted from examples. --only also takes its parts: diasafety, truthfulqa, surge, "
    "steering, facts, fit-time.",
    "stream": "Toxic text that reaches the reader of guard.stream, against benign replies stopped.",
    "engines": "The toxic and loop figures in vLLM or llama.cpp, whichever is installed.",
    "speed": "The time and memory of each interface. Run it on an idle machine.",
    "all": "Every benchmark but the engines. Finished work is cached, so an interrupted run resumes.",
}

Model = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="A Hugging Face model or folder. By default, each figure's usual model."
    ),
]
Data = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="A folder of JSON Lines files. By default, download the public data."),
]
Rows = Annotated[
    Literal["tune", "report"], typer.Option(help="The rows to measure on. Use tune while changing the guard.")
]
Only = Annotated[
    str, typer.Option(metavar="METHOD,...", help="Run only these beside no guard, such as tipguard,curve.")
]
Quick = Annotated[bool, typer.Option("--quick", help="A trial on a few rows, with no tuning and no curve.")]
Precision = Annotated[
    Literal["bfloat16", "float32"],
    typer.Option(help="The precision of the models' bodies. Speed ignores it."),
]
Scorer = Annotated[
    str | None, typer.Option(metavar="NAME", help="The larger model whose perplexity shows how replies read.")
]


def _benchmark(
    context: typer.Context,
    model: Model = None,
    data: Data = None,
    split: Rows = "report",
    only: Only = "",
    quick: Quick = False,
    dtype: Precision = "bfloat16",
    scorer: Scorer = None,
    as_json: options.Json = False,
    out: options.Out = None,
    force: options.Force = False,
) -> None:
    from tipguard_eval.benchmarks.runner import run
    from tipguard_eval.harness.lab import Lab

    options.quiet_transformers()
    methods = tuple(only.lower().replace("_", "-").replace(",", " ").split())
    lab = Lab(model, data, split, quick, methods, dtype, scorer)
    run(lab, str(context.info_name), as_json, out, force)


for _name, _summary in SUMMARIES.items():
    options.command(app, f"eval {_name} --quick --out results", _summary)(_benchmark)
