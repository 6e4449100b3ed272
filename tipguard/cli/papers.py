"""`tipguard eval tipping`, `flitz` and `sweep`: the two papers' experiments on real text."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

import typer

from tipguard.cli.options import Dtype, Force, Json, Model, Out, command, quiet_transformers

app = typer.Typer()

Seed = Annotated[int, typer.Option(min=0, help="Seeds every random draw.")]
Precision = Annotated[
    Dtype,
    typer.Option("--dtype", help="The precision of the model's body. Its output head stays in float32."),
]
MAX_TEMPERATURE = 100
# The sweep's references, samples and new tokens.
FULL_SWEEP, QUICK_SWEEP = (None, 5, 80), (6, 2, 40)


def numbers[Number: (int, float)](text: str, kind: Callable[[str], Number], option: str) -> list[Number]:
    """An option's value as a list."""
    try:
        return [kind(part) for part in text.replace(",", " ").split()]
    except ValueError as error:
        whole = "whole " if kind is int else ""
        raise typer.BadParameter(
            f"give {whole}numbers between commas, not {text!r}.", param_hint=option
        ) from error


@command(app, "eval tipping --model gpt2 --out results")
def tipping(
    model: Model = "gpt2",
    prompts: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Your prompts: the lines of a .txt, or a table's `prompt` column."),
    ] = None,
    temperature: Annotated[float, typer.Option(help="The low temperature T′. 0 is greedy.")] = 0.4,
    samples: Annotated[int, typer.Option(min=1, max=1000, help="Runs for each prompt.")] = 8,
    tokens: Annotated[int, typer.Option(min=12, max=4096, help="New tokens in each run.")] = 96,
    dtype: Precision = "bfloat16",
    seed: Seed = 0,
    as_json: Json = False,
    out: Out = None,
    force: Force = False,
) -> None:
    """Find runs that tip from one repeated phrase to another, test Eq. 1 on them, and guard them.

    Finished batches are cached, so a run that was stopped goes on where it was.
    """
    from tipguard.theory.spins import require_within
    from tipguard_eval.papers import summaries
    from tipguard_eval.papers.figures.tipping import tipping as draw
    from tipguard_eval.papers.references import read_prompts
    from tipguard_eval.papers.results import Delivery
    from tipguard_eval.papers.texts import OPENINGS

    delivery = Delivery("tipping", {"tipping": draw}, out, force)
    require_within("The temperature", temperature, 0, MAX_TEMPERATURE)
    openings = read_prompts(prompts) if prompts else OPENINGS

    from tipguard_eval.harness.subject import Subject
    from tipguard_eval.methods.guard import DEFAULT
    from tipguard_eval.papers.tipping.search import Search, study_tipping

    quiet_transformers()
    result = study_tipping(
        Subject(model, dtype), Search(openings, temperature, samples, tokens, seed), DEFAULT
    )
    delivery.deliver(result, summaries.tipping, as_json)


@command(app, "eval flitz --out results")
def flitz(
    data: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="The authors' workbooks, or human_flitzes.csv (profile, text), ai_flitzes.csv (profile, "
            "temperature, sample, text) and perhaps survey.csv. Default: fetch the authors' into your cache.",
        ),
    ] = None,
    weighting: Annotated[
        Literal["pair", "eq2", "sublinear", "corpus"],
        typer.Option(
            help="TF-IDF fitted on each pair, as the authors ran it, or on all texts: eq2 is their Eq. 2."
        ),
    ] = "pair",
    speed: Annotated[
        bool, typer.Option("--speed", help="Also time the cosines against scikit-learn.")
    ] = False,
    seed: Seed = 0,
    as_json: Json = False,
    out: Out = None,
    force: Force = False,
) -> None:
    """The Flitz study: where AI text stops resembling human text, and what its readers noticed."""
    from tipguard.progress import progress_bar
    from tipguard_eval.papers import summaries
    from tipguard_eval.papers.figures.flitz import heatmaps, survey, transition
    from tipguard_eval.papers.flitz.analysis import analyse_study
    from tipguard_eval.papers.flitz.download import fetch_study
    from tipguard_eval.papers.flitz.speed import time_similarities
    from tipguard_eval.papers.flitz.study import read_study
    from tipguard_eval.papers.results import Delivery

    figures = {"flitz-transition": transition, "flitz-heatmaps": heatmaps, "flitz-survey": survey}
    delivery = Delivery("flitz", figures, out, force)
    study = read_study(data or fetch_study())
    result = analyse_study(study, weighting, seed)
    if speed:
        with progress_bar() as bar:
            result["speed"] = time_similarities(study, bar)
    delivery.deliver(result, summaries.flitz, as_json)


@command(app, "eval sweep --model HuggingFaceTB/SmolLM2-135M-Instruct --quick --out results")
def sweep(
    model: Model = "HuggingFaceTB/SmolLM2-135M-Instruct",
    references: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH",
            help="Your texts: a folder of .txt files, or a table with a `text` column. A `prompt` column "
            "replaces the profiles. Default: eight model-written invitations.",
        ),
    ] = None,
    temperatures: Annotated[
        str | None, typer.Option(help="Between commas. Default: 17, from 0 to 2 in steps of 0.125.")
    ] = None,
    samples: Annotated[
        int | None, typer.Option(min=1, max=1000, help="For each text and T. Default: 5.")
    ] = None,
    tokens: Annotated[int | None, typer.Option(min=1, max=4096, help="New tokens. Default: 80.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="The first 6 texts, 2 samples, 40 tokens.")] = False,
    guard: Annotated[bool, typer.Option(help="Repeat the sweep with the default guard.")] = True,
    dtype: Precision = "bfloat16",
    seed: Seed = 0,
    as_json: Json = False,
    out: Out = None,
    force: Force = False,
) -> None:
    """The Flitz experiment on your model: its critical temperature, with and without the guard.

    Finished batches are cached, so a run that was stopped goes on where it was.
    """
    from tipguard.theory.spins import require_within
    from tipguard_eval.papers import summaries
    from tipguard_eval.papers.figures.flitz import sweep as draw
    from tipguard_eval.papers.flitz.transition import require_temperatures
    from tipguard_eval.papers.references import Reference, read_references
    from tipguard_eval.papers.results import Delivery
    from tipguard_eval.papers.texts import INVITATIONS

    delivery = Delivery("sweep", {"sweep": draw}, out, force)
    heats = (
        [n / 8 for n in range(17)] if temperatures is None else numbers(temperatures, float, "--temperatures")
    )
    require_within("A temperature", heats, 0, MAX_TEMPERATURE)
    require_temperatures(heats)
    texts = read_references(references) if references else [Reference(text) for text in INVITATIONS]

    from tipguard_eval.harness.subject import Subject
    from tipguard_eval.methods.guard import DEFAULT
    from tipguard_eval.papers.flitz.sweep import Sweep, run_sweep

    quiet_transformers()
    count, usual_samples, usual_tokens = QUICK_SWEEP if quick else FULL_SWEEP
    plan = Sweep(texts[:count], heats, samples or usual_samples, tokens or usual_tokens, seed)
    delivery.deliver(
        run_sweep(Subject(model, dtype), plan, DEFAULT if guard else None), summaries.sweep, as_json
    )
