"""Timing a job and its bare counterpart in turn, in a new process, so that the peak memory is theirs."""

import multiprocessing
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from statistics import median
from time import perf_counter

import numpy as np
import psutil
import torch
from scipy.stats import t as student
from transformers.utils import logging

from tipguard_eval.measures.intervals import Estimate
from tipguard_eval.report.result import Figures
from tipguard_eval.timing.bench import Bench, Interface, Work
from tipguard_eval.timing.turns import in_turn

MEMORY_INTERVAL = 0.01  # seconds
MOST_PAIRS = 40


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return perf_counter()


def overhead(guarded: list[float], unguarded: list[float]) -> Estimate:
    """The geometric mean of the pairs' ratios, less 1, with Student's interval. One pair has no interval."""
    logs = np.log(np.divide(guarded, unguarded))
    spread = (
        student.ppf(0.975, len(logs) - 1) * logs.std(ddof=1) / len(logs) ** 0.5 if len(logs) > 1 else np.nan
    )
    value, low, high = np.expm1(logs.mean() + np.array([0, -spread, spread])).tolist()
    return Estimate(value, low, high, len(logs))


def seconds(job: Callable[[], object]) -> float:
    return in_turn({"": job}, [0], now)[""].seconds[0]


def _first_run(
    job: Callable[[], object], in_child: Callable[[], list[psutil.Process]]
) -> tuple[float, float]:
    """A job's seconds, and the most MiB resident meanwhile: in a child process if there is one, else here."""
    done, peaks = threading.Event(), {False: 0, True: 0}

    def watch() -> None:
        while not done.wait(MEMORY_INTERVAL):
            for child, process in [(False, psutil.Process()), *((True, one) for one in in_child())]:
                with suppress(psutil.NoSuchProcess):
                    peaks[child] = max(peaks[child], process.memory_info().rss)

    (watcher := threading.Thread(target=watch)).start()
    try:
        taken = seconds(job)
    finally:
        done.set()
        watcher.join()
    return taken, (peaks[True] or peaks[False] or psutil.Process().memory_info().rss) / 2**20


def measure(work: Work, budget: float) -> Figures:
    """The first run of each side gives its memory. Timed pairs follow, for about `budget` seconds."""
    sides = {"bare_": work.bare} if work.bare else {}
    sides[""] = work.ours
    first = {
        side: _first_run(job, list if side else psutil.Process().children) for side, job in sides.items()
    }
    pairs = max(1, min(MOST_PAIRS, round(budget / sum(taken for taken, _ in first.values()))))
    turns = in_turn(dict(reversed(sides.items())), range(pairs), now)
    times = {side: own.seconds for side, own in turns.items()}
    figures = {"overhead": overhead(times[""], times["bare_"])} if work.bare else {}
    figures |= {f"{side}time": Estimate(median(times[side]), rows=len(times[side])) for side in sorted(sides)}
    return figures | {f"{side}memory": Estimate(first[side][1]) for side in sorted(sides)}


def _measure(
    interface: Interface, size: int, model: str, paragraphs: Sequence[str], budget: float
) -> Figures:
    logging.disable_progress_bar()
    with Bench(model, paragraphs) as bench:
        return measure(interface.work(bench, size), budget)


def measure_apart(
    interface: Interface, size: int, model: str, paragraphs: Sequence[str], budget: float
) -> Figures:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(_measure, interface, size, model, paragraphs, budget).result()
