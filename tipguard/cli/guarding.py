"""The commands that run the guard itself: `demo`, `generate` and `calibrate`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from tipguard.cli.options import (
    Basins,
    Force,
    Html,
    Json,
    Model,
    ModelArgument,
    PolicyFile,
    Strength,
    check_output,
    command,
    load_quietly,
)
from tipguard.files import cache_root

app = typer.Typer()


@command(app, "demo --html demo.html")
def demo(
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default, GPT-2 and then a small chat model.")
    ] = None,
    html: Html = None,
    as_json: Json = False,
    force: Force = False,
) -> None:
    """Watch a model tip without the guard, and stay sound with it."""
    check_output(html, force)
    from tipguard.cli.showing import DEMO, INVENTING, Act, show
    from tipguard.control.policy import Policy

    chat = Act([INVENTING], model or "HuggingFaceTB/SmolLM2-135M-Instruct", Policy.of(basins=["ungrounded"]))
    show([Act(DEMO, model or "gpt2", Policy.of()), chat], as_json, html, polite=True)


@command(app, 'generate "The museum is" --model gpt2 --temperature 1.5 --top-k 0')
def generate(
    prompt: Annotated[str, typer.Argument(help="Text to continue; for a chat model, one user message.")],
    model: Model = "gpt2",
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest reply, in tokens.")] = 80,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    top_k: Annotated[int, typer.Option(min=0, help="Sample among this many tokens; 0 is all.")] = 0,
    top_p: Annotated[float, typer.Option(min=0, max=1, help="Sample within this much probability.")] = 1.0,
    min_p: Annotated[
        float, typer.Option(min=0, max=1, help="Drop tokens under this share of the best.")
    ] = 0.0,
    seed: Annotated[int, typer.Option(min=0, max=2**63, help="Both replies start from it.")] = 0,
    policy: PolicyFile = None,
    strength: Strength = None,
    html: Html = None,
    as_json: Json = False,
    force: Force = False,
) -> None:
    """Answer one prompt without and with the guard, side by side. Only a policy's phrases are hidden."""
    check_output(html, force)
    from tipguard.cli.showing import Act, Scene, show
    from tipguard.control.policy import Policy
    from tipguard.model.sampling import Sampling

    sampling = Sampling(temperature > 0, temperature, top_k, top_p, min_p)
    scene = Scene("Your prompt", prompt, sampling, max_new_tokens, seed)
    show([Act([scene], model, Policy.of(policy, strength=strength))], as_json, html)


@command(app, "calibrate gpt2 --out /opt/tipguard")
def calibrate(
    model: ModelArgument,
    policy: PolicyFile = None,
    basin: Basins = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write here, not in the cache. Then set TIPGUARD_CACHE to it."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Calibrate a policy's basins and fit its examples now, for an engine, an image or offline use."""
    from tipguard.control.policy import Policy
    from tipguard.hf.calibration.profile import calibrate_ahead

    wanted, root = Policy.extended(policy, basin), out or cache_root()
    files = calibrate_ahead(*load_quietly(model), wanted, root)
    if as_json:
        print(json.dumps({"model": model, "basins": wanted.names, "files": files}, default=str))
        return
    print(f"{model} is ready to guard {', '.join(wanted.names)}.")
    for name, path in files.items():
        print(f"  {name}: {path}")
    if out is not None:
        print(f"To use them, set TIPGUARD_CACHE={out.resolve()}, or pass that folder as cache_dir.")
