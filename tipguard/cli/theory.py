"""`tipguard theory`: the two papers' mathematics, as figures and data."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from tipguard.cli.options import Force, Json, Out, command, example, quiet_transformers
from tipguard.cli.papers import Seed, numbers

app = typer.Typer(
    help="Reproduce the theory in the two papers.", epilog=example("theory head"), no_args_is_help=True
)

SpinFile = Annotated[
    Path | None,
    typer.Option(
        "--spins",
        metavar="FILE",
        help='Your own spins, as JSON: {"spins": {"A": [0.4, -0.3, 0], "B": ...}}. Default: the paper\'s.',
    ),
]


class Part(StrEnum):
    """The three spin-glass experiments."""

    TRANSITION = "transition"
    ENERGY = "energy"
    OVERLAPS = "overlaps"


@command(app, "theory head --prompt ACCA --out results")
def head(
    spins: SpinFile = None,
    prompt: Annotated[
        str | None, typer.Option(help='Spin names, as ACCA or "A C". Default: the first.')
    ] = None,
    steps: Annotated[int, typer.Option(min=2, max=1000, help="Tokens to generate.")] = 24,
    temperature: Annotated[float, typer.Option(help="T′ for the broadening and the remedies.")] = 0.02,
    lift: Annotated[float, typer.Option(help="How far gap cooling raises the bad token's level.")] = 0.02,
    seed: Seed = 0,
    as_json: Json = False,
    out: Out = None,
    force: Force = False,
) -> None:
    """The attention head: energy levels, each tip against Eq. 1, and how to delay it.

    The spins file may also hold the head's matrices, as "w_q" and "w_k".
    """
    from tipguard.progress import progress_bar
    from tipguard_eval.papers import summaries
    from tipguard_eval.papers.figures.head import robustness, tips
    from tipguard_eval.papers.results import Delivery
    from tipguard_eval.papers.tipping.head import Spins, paper_examples, study_head

    delivery = Delivery("head", {"head-tips": tips, "head-robustness": robustness}, out, force)
    named = Spins.read(spins)
    opening = named.names[0] if prompt is None else prompt
    with progress_bar() as bar:
        result = study_head(named, opening, steps, temperature, lift, seed, bar)
    result["examples"] = paper_examples(steps) if spins is None and prompt is None else {}
    delivery.deliver(result, summaries.head, as_json)


@command(app, "theory layers --model gpt2 --out results")
def layers(
    spins: SpinFile = None,
    depth: Annotated[int, typer.Option("--layers", min=1, max=200, help="Layers for the token paths.")] = 10,
    residual: Annotated[
        float, typer.Option(help="The share of each layer's output added to its input.")
    ] = 0.3,
    spread: Annotated[float, typer.Option(help="How far the random matrices lie from the identity.")] = 0.3,
    population: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help='Your own species for Eq. 2, as JSON: {"sizes": [600, 400], "stages": [{"layers": 2000, '
            '"F": [[0.9, 0.1], [0.1, 0.5]]}]}.',
        ),
    ] = None,
    model: Annotated[str | None, typer.Option(help="Also measure this Hugging Face model's layers.")] = None,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Text for --model, which reads its first 512 tokens.")
    ] = None,
    seed: Seed = 0,
    as_json: Json = False,
    out: Out = None,
    force: Force = False,
) -> None:
    """Many layers: token paths, and the giant cluster of Eq. 2 in simulation and in a real model."""
    from tipguard.progress import progress_bar
    from tipguard_eval.papers import summaries
    from tipguard_eval.papers.figures.layers import layers as draw
    from tipguard_eval.papers.results import Delivery
    from tipguard_eval.papers.tables import read_text
    from tipguard_eval.papers.texts import PASSAGE
    from tipguard_eval.papers.tipping.head import Spins
    from tipguard_eval.papers.tipping.layers import (
        example_population,
        read_population,
        study_clusters,
        study_paths,
    )

    if text and not model:
        raise typer.BadParameter("it is read by a model, so give --model too.", param_hint="--text")
    delivery = Delivery("layers", {"layers": draw}, out, force)
    passage = read_text(text) if text else PASSAGE
    species = read_population(population) if population else example_population()
    with progress_bar() as bar:
        paths = study_paths(Spins.read(spins), depth, residual, spread, seed, bar)
        result = {"paths": paths, "clusters": study_clusters(species, seed, bar), "model": None}
    if model:
        from tipguard_eval.harness.subject import Subject
        from tipguard_eval.papers.tipping.model_layers import study_model_layers

        quiet_transformers()
        result["model"] = study_model_layers(Subject(model, None), passage)
    delivery.deliver(result, summaries.layers, as_json)


@command(app, "theory spinglass --only transition --out results")
def spinglass(
    only: Annotated[list[Part] | None, typer.Option(help="Run only this part. May be repeated.")] = None,
    sweep: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", help="JSON from `eval flitz` or `eval sweep`, to set beside the transition."
        ),
    ] = None,
    bipartite: Annotated[str, typer.Option(help="Transition: the two species' sizes.")] = "400,400",
    points: Annotated[int, typer.Option(min=2, max=50, help="Energy: βs a side. The paper has 20.")] = 9,
    sizes: Annotated[
        str, typer.Option(help="Overlaps: the sizes of people, human and AI spins.")
    ] = "20,20,20",
    betas: Annotated[str, typer.Option(help="Overlaps: the βs of each side.")] = "0,0.5,1,1.25,1.5,2",
    steps: Annotated[int, typer.Option(help="Overlaps: Gibbs steps, half of them burn-in.")] = 2000,
    replicates: Annotated[int, typer.Option(help="Overlaps: independent sets of couplings.")] = 100,
    step: Annotated[
        Literal["exact", "printed"], typer.Option(help="Overlaps: the exact Gibbs step, or the paper's.")
    ] = "exact",
    speed: Annotated[bool, typer.Option("--speed", help="Also time the grid against a scipy loop.")] = False,
    seed: Seed = 0,
    as_json: Json = False,
    out: Out = None,
    force: Force = False,
) -> None:
    """The spin glass: its true transition, the energy diagram, and the grid of overlaps."""
    from tipguard.progress import progress_bar
    from tipguard.theory.spinglass import Step
    from tipguard_eval.papers import summaries
    from tipguard_eval.papers.figures import spinglass as figures
    from tipguard_eval.papers.flitz import spinglass as study
    from tipguard_eval.papers.flitz.speed import time_grid
    from tipguard_eval.papers.results import Delivery

    parts = [part for part in Part if not only or part in only or (sweep and part == Part.TRANSITION)]
    delivery = Delivery(
        "spinglass", {f"spinglass-{part}": getattr(figures, part) for part in parts}, out, force
    )
    grid = study.Grid(
        numbers(sizes, int, "--sizes"), numbers(betas, float, "--betas"), steps, replicates, Step(step)
    )
    result: dict[str, Any] = {"sweeps": [study.read_sweep(path) for path in sweep or []]}
    with progress_bar() as bar:
        if Part.TRANSITION in parts:
            result["transition"] = study.study_transition(numbers(bipartite, int, "--bipartite"), seed, bar)
        if Part.ENERGY in parts:
            result["energy"] = study.study_energy(points, seed, bar)
        if Part.OVERLAPS in parts:
            result["overlaps"] = study.study_overlaps(grid, seed, bar)
        if speed:
            result["speed"] = time_grid(grid.sizes, grid.cells, grid.steps, seed, bar)
    delivery.deliver(result, summaries.spinglass, as_json)
