"""The time and memory that the guard adds, through each interface, on the model as users load it."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec

from tipguard.progress import progress_bar
from tipguard_eval.harness.lab import BASE_MODEL, Lab
from tipguard_eval.report.result import Result, at_most
from tipguard_eval.timing import commands, decoding, engines, library, load
from tipguard_eval.timing.bench import Interface
from tipguard_eval.timing.pairs import measure_apart

SECONDS_A_ROW = 12.0  # of timed pairs, though one pair may take longer
START_TARGETS = {"tipguard --help": 0.3, "cached start": 0.2}  # seconds


def _interfaces(part: str, interfaces: Sequence[Interface], lab: Lab, result: Result) -> None:
    """A quick run times the part's first interface alone, at its usual size."""
    jobs, rows = [], {}
    for interface in interfaces:
        if missing := [module for module in interface.needs if not find_spec(module)]:
            label = interface.label.format(interface.usual)
            print(f"Leaving out {label}: {missing[0]} is not installed.", file=sys.stderr)
        else:
            jobs += [(interface, size) for size in (interface.usual, interface.usual * interface.growth)]
    paragraphs = [row["text"] for row in lab.rows("wikitext")]
    with progress_bar() as bar:
        for interface, size in bar.track(jobs[: lab.size(None, 1)], description=f"Timing the {part}"):
            own = None if lab.model else interface.model
            label = interface.label.format(f"{size:,}") + (f" ({own.rpartition('/')[2]})" if own else "")
            model = own or lab.model or BASE_MODEL
            rows[label] = measure_apart(interface, size, model, paragraphs, lab.size(SECONDS_A_ROW, 0))
    result.add(part, f"The {part}, beside the bare model's work", rows)


def _start_up(lab: Lab, result: Result) -> None:
    rows = commands.start_up(lab.model or BASE_MODEL, lab.size(5, 1))
    result.add("start-up", "Start-up", rows)
    for label, figures in rows.items():
        result.check([at_most("time", START_TARGETS[label])], figures, label)


PARTS: dict[str, Callable[[Lab, Result], None]] = {
    "decoding": decoding.run,
    "start-up": _start_up,
    "library": partial(_interfaces, "library", library.INTERFACES),
    "commands": partial(_interfaces, "commands", commands.INTERFACES),
    "batching": load.batching,
    "load": load.clients,
    "monitor": load.monitor,
    "engines": partial(_interfaces, "engines", engines.INTERFACES),
}
PEERS = (*decoding.PEERS, *PARTS)


def run(lab: Lab) -> Result:
    parts, lab = lab.parts(PARTS)
    result = Result({"model, as users load it": lab.model or BASE_MODEL})
    for name in parts:
        PARTS[name](lab, result)
    return result
