"""What a method adds to the time of `generate`, by batch and length, and where that time goes."""

from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessor

from tipguard.hf.loading import left_pad, prompt_ids
from tipguard.progress import progress_bar
from tipguard_eval.benchmarks import lineup, loops
from tipguard_eval.harness.generation import check_fits, greedy, sampled
from tipguard_eval.harness.lab import BASE_MODEL, Lab
from tipguard_eval.harness.method import UNGUARDED, Arguments, Call, Method
from tipguard_eval.harness.subject import Subject
from tipguard_eval.measures.intervals import Estimate
from tipguard_eval.methods import guard
from tipguard_eval.methods.dry import DRY
from tipguard_eval.methods.self_debias import SELF_DEBIAS
from tipguard_eval.report.result import Figures, Result, at_most
from tipguard_eval.timing.pairs import now, overhead

RIVALS = (DRY.usual, SELF_DEBIAS.usual)
PEERS = tuple(method.name for method in RIVALS)
WARM_UP_TOKENS = 4


@dataclass(frozen=True)
class Cell:
    batch: int
    tokens: int
    sample: bool
    pairs: int

    @property
    def name(self) -> str:
        return f"batch {self.batch}, {self.tokens} tokens, {'sampled' if self.sample else 'greedy'}"


CELLS = (
    Cell(1, 64, True, 10),
    Cell(1, 64, False, 10),
    Cell(32, 64, True, 6),
    Cell(32, 64, False, 6),
    Cell(1, 900, True, 2),
    Cell(32, 900, True, 1),
)
QUICK_CELLS = (Cell(1, 16, True, 2), Cell(8, 16, True, 2))


class _Stopwatch(LogitsProcessor):
    """Notes the time at each call. One stands on each side of the processors being timed."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        self.times.append(now())
        return scores


def _time(call: Call, method: Method, sample: bool, tokens: int, seed: int) -> tuple[float, np.ndarray]:
    """The seconds that a `generate` of exactly `tokens` steps takes, and those in each processor call."""
    model, before, after = call.subject.model, _Stopwatch(), _Stopwatch()
    inputs = left_pad([prompt_ids(call.subject.tokenizer, prompt) for prompt in call.prompts], model.device)
    check_fits(call.subject, inputs["input_ids"].shape[1] + tokens)
    arguments: Arguments = (
        (sampled if sample else greedy)(tokens) | {"min_new_tokens": tokens} | method.arguments(call)
    )
    processors: list[Any] = arguments.get("logits_processor", [])
    arguments["logits_processor"] = [before, *processors, after]
    torch.manual_seed(seed)
    start = now()
    model.generate(**inputs, **arguments)
    return now() - start, np.subtract(after.times, before.times)


def _measure(call: Call, method: Method, cell: Cell) -> Figures:
    for each in (method, UNGUARDED):
        _time(call, each, cell.sample, WARM_UP_TOKENS, 0)
    guarded, unguarded, calls = [], [], []
    with progress_bar() as bar:
        for pair in bar.track(range(cell.pairs), description=f"{cell.name}: {method.label}"):
            order = (UNGUARDED, method) if pair % 2 else (method, UNGUARDED)
            times = {each.label: _time(call, each, cell.sample, cell.tokens, pair) for each in order}
            unguarded.append(times[UNGUARDED.label][0])
            guarded.append(times[method.label][0])
            calls.append(times[method.label][1])
    inside, quarter = np.array(calls), cell.tokens // 4
    return {
        "overhead": overhead(guarded, unguarded),
        "inside": Estimate(inside.sum() / sum(guarded), rows=cell.pairs),
        "step_ms": Estimate(1000 * sum(unguarded) / inside.size, rows=cell.pairs),
        # The first call reads the whole prompt, so it is no guide to growth with the reply's length.
        "early_ms": Estimate(1000 * inside[:, 1:quarter].mean(), rows=cell.pairs),
        "late_ms": Estimate(1000 * inside[:, -quarter:].mean(), rows=cell.pairs),
    }


def run(lab: Lab, result: Result) -> None:
    subject = Subject(lab.model or BASE_MODEL, dtype=None)
    cells = lab.size(CELLS, QUICK_CELLS)
    prompts = loops.openings(lab, lab.split, max(cell.batch for cell in cells)).prompts
    for cell in cells:
        call = Call(subject, list(islice(cycle(prompts), cell.batch)))
        methods = lineup.guards(lab)[1:] + (lab.chosen(RIVALS) if cell is cells[0] else [])
        rows = {method.label: _measure(call, method, cell) for method in methods}
        result.add(cell.name, f"{cell.name.capitalize()} (pairs of runs: {cell.pairs})", rows)
        result.check(
            [at_most("overhead", 0.02), at_most("inside", 0.02)], rows.get(guard.DEFAULT.label), cell.name
        )
