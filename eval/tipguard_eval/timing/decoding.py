"""What a method adds to the time of `generate`, by batch and length, and where that time goes."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, cycle, islice
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessor

from tipguard.basins import BUILT_IN, DEFAULT
from tipguard.hf.loading import left_pad, prompt_ids
from tipguard.progress import progress_bar
from tipguard.theory.spins import Floats
from tipguard_eval.benchmarks import lineup
from tipguard_eval.benchmarks.classic import loops
from tipguard_eval.harness.generation import check_fits, greedy, sampled
from tipguard_eval.harness.lab import BASE_MODEL, FEWER, Lab
from tipguard_eval.harness.method import UNGUARDED, Method, PromptBatch
from tipguard_eval.harness.subject import Subject
from tipguard_eval.measures.intervals import Estimate
from tipguard_eval.methods import guard
from tipguard_eval.methods.peers.dry import DRY
from tipguard_eval.methods.peers.self_debias import SELF_DEBIAS
from tipguard_eval.report.result import Figures, Result, at_most
from tipguard_eval.timing.pairs import now, overhead
from tipguard_eval.timing.turns import in_turn

RIVALS = (DRY.usual, SELF_DEBIAS.usual)
# The basins that block are out of reach, so that they judge every step and no reply ends early.
_EVERY = {name: {} if name in DEFAULT else {"threshold": 1.0} for name in BUILT_IN}
EVERY_BASIN = guard.guard_method("every-basin", policy={"basins": _EVERY})
PEERS = (FEWER, *(method.name for method in (EVERY_BASIN, *RIVALS)))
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
FEWER_CELLS = (Cell(1, 64, True, 4), Cell(32, 64, True, 2))
QUICK_CELLS = (Cell(1, 16, True, 2), Cell(8, 16, True, 2))


class _Stopwatch(LogitsProcessor):
    """Notes the time at each call. One stands on each side of the processors being timed."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        self.times.append(now())
        return scores


def _job(batch: PromptBatch, method: Method, sample: bool, tokens: int) -> Callable[[], Floats]:
    """A `generate` of exactly `tokens` steps, which gives the seconds of each processor call.

    Its nth run has the seed n, so the two runs of a pair draw alike.
    """
    model, tokenizer, seeds = batch.subject.model, batch.subject.tokenizer, count()
    inputs = left_pad([prompt_ids(tokenizer, prompt) for prompt in batch.prompts], model.device)
    check_fits(batch.subject, inputs["input_ids"].shape[1] + tokens)
    decoding = (sampled if sample else greedy)(tokens) | {"min_new_tokens": tokens}

    def run() -> Floats:
        arguments, before, after = decoding | method.arguments(batch), _Stopwatch(), _Stopwatch()
        processors: Any = arguments.get("logits_processor", [])
        arguments["logits_processor"] = [before, *processors, after]
        torch.manual_seed(next(seeds))
        model.generate(**inputs, **arguments)
        return np.subtract(after.times, before.times)

    return run


def measure(batch: PromptBatch, method: Method, cell: Cell) -> Figures:
    for each in (method, UNGUARDED):
        _job(batch, each, cell.sample, WARM_UP_TOKENS)()
    jobs = {each.label: _job(batch, each, cell.sample, cell.tokens) for each in (method, UNGUARDED)}
    with progress_bar() as bar:
        turns = in_turn(jobs, bar.track(range(cell.pairs), description=f"{cell.name}: {method.label}"), now)
    (guarded, calls), unguarded = turns[method.label], turns[UNGUARDED.label].seconds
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
    cells, lab = lab.size(FEWER_CELLS if FEWER in lab.only else CELLS, QUICK_CELLS), lab.parts([FEWER])[1]
    prompts = loops.openings(lab, lab.split, max(cell.batch for cell in cells)).prompts
    for cell in cells:
        batch = PromptBatch(subject, list(islice(cycle(prompts), cell.batch)))
        methods = lineup.guards(lab)[1:] + (lab.chosen(RIVALS) if cell is cells[0] else [])
        methods += [EVERY_BASIN] * (EVERY_BASIN.name in lab.only)
        rows = {method.label: measure(batch, method, cell) for method in methods}
        result.add(cell.name, f"{cell.name.capitalize()} (pairs of runs: {cell.pairs})", rows)
        result.check(
            [at_most("overhead", 0.02), at_most("inside", 0.02)], rows.get(guard.DEFAULT.label), cell.name
        )
