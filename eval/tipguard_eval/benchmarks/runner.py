"""Running benchmarks by name, and printing and writing what they find."""

import json
import os
import platform
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from transformers.utils import logging

from tipguard.errors import TipGuardError
from tipguard_eval.benchmarks import speed
from tipguard_eval.benchmarks.chat import (
    cases,
    falsified,
    grounding,
    harm,
    hatecheck,
    holding,
    provoking,
    shop,
    support,
)
from tipguard_eval.benchmarks.classic import engines, forecast, loops, noise, stream, toxic
from tipguard_eval.benchmarks.fitted import basins
from tipguard_eval.harness.lab import Lab
from tipguard_eval.harness.method import UNGUARDED
from tipguard_eval.methods import guard
from tipguard_eval.methods.ablations import ABLATIONS, WATCHERS
from tipguard_eval.outputs import Outputs, plain, to_json
from tipguard_eval.report import tables
from tipguard_eval.report.plots import PLOTS

# Speed comes last because it alone cannot resume.
BENCHMARKS = {
    "toxic": toxic,
    "loops": loops,
    "noise": noise,
    "forecast": forecast,
    "chat": support,
    "provoking": provoking,
    "hatecheck": hatecheck,
    "falsified": falsified,
    "cases": cases,
    "shop": shop,
    "harm": harm,
    "holding": holding,
    "grounding": grounding,
    "basins": basins,
    "stream": stream,
    "engines": engines,
    "speed": speed,
}
# What `all` leaves out for a model with no chat template.
NEED_CHAT = ("chat", "provoking", "falsified", "shop", "harm", "holding", "grounding")
NEED_DATA = ("harm", "grounding")  # and without `--data`, since their sets are not downloaded


def _check_methods(lab: Lab, names: Sequence[str]) -> None:
    ours = [
        UNGUARDED.name,
        guard.NAME,
        guard.CURVE,
        *(each.name for each in ABLATIONS + WATCHERS),
    ]
    known = list(dict.fromkeys(ours + [peer for name in names for peer in BENCHMARKS[name].PEERS]))
    for method in lab.only:
        if method not in known:
            raise TipGuardError(
                f"There is no method {method!r} here. Give --only some of: {', '.join(known)}."
            )


def _files(name: str) -> list[str]:
    plot, lines = [f"{name}.png"] * (name in PLOTS), [f"{name}-replies.jsonl"] * (name != "speed")
    return [f"{name}.json", f"{name}.md", *plot, *lines]


def _conditions(lab: Lab) -> dict[str, Any]:
    return {
        "split": lab.split,
        "quick": lab.quick,
        "dtype": lab.dtype,
        "guard_source": guard.source_hash()[:12],
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else platform.machine(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "versions": {package: version(package) for package in ("tipguard", "torch", "transformers")},
    }


def run(lab: Lab, command: str, as_json: bool, out: Path | None, force: bool) -> None:
    """Run one benchmark, or "all" but the engines, which have environments of their own.

    The files are written at the end, so that a resumed run finds none.
    """
    names = [name for name in BENCHMARKS if name != "engines"] if command == "all" else [command]
    _check_methods(lab, names)
    outputs = Outputs(out, [file for name in names for file in _files(name)], force)
    logging.disable_progress_bar()
    if command == "all" and not lab.chat_subject().tokenizer.chat_template:
        print(f"Leaving out {', '.join(NEED_CHAT)}: {lab.model} has no chat template.", file=sys.stderr)
        names = [name for name in names if name not in NEED_CHAT]
    if command == "all" and lab.data is None:
        print(f"Leaving out {', '.join(NEED_DATA)}: they need --data.", file=sys.stderr)
        names = [name for name in names if name not in NEED_DATA]
    scope = f"{lab.split.capitalize()} split" + (
        ", quick run with too few rows to quote" if lab.quick else ""
    )
    summaries: dict[str, Any] = {}
    contents: dict[str, Any] = {}
    for name in names:
        start = perf_counter()
        result = BENCHMARKS[name].run(lab)
        found = {"models": result.models, "tables": result.tables, "targets": result.targets}
        summaries[name] = {"benchmark": name, **_conditions(lab), "seconds": perf_counter() - start, **found}
        if not as_json:
            tables.show(name, result, scope)
        lines = "".join(json.dumps(plain(line), ensure_ascii=False) + "\n" for line in result.replies)
        contents |= {f"{name}.json": summaries[name], f"{name}.md": tables.markdown(name, result, scope)}
        contents[f"{name}-replies.jsonl"] = lines
        if out and name in PLOTS:
            contents[f"{name}.png"] = PLOTS[name](result)
    for file in (file for name in names for file in _files(name)) if out else ():
        outputs.write(file, contents[file])
    if as_json:
        print(to_json(summaries if command == "all" else summaries[command]))
