"""The server under many clients, and what a monitor costs for each reply."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from tipguard import Monitor, Report, TipGuard, read_log
from tipguard.hf.loading import left_pad
from tipguard.monitor.reply import FinishedReply
from tipguard_eval.harness.lab import SMALL_CHAT_MODEL, Lab
from tipguard_eval.harness.subject import Subject
from tipguard_eval.measures.intervals import Estimate, share
from tipguard_eval.report.result import Result, at_least
from tipguard_eval.timing.bench import Bench
from tipguard_eval.timing.commands import ask, complete, serving
from tipguard_eval.timing.library import exactly
from tipguard_eval.timing.pairs import now, overhead
from tipguard_eval.timing.turns import in_turn

MODEL = "distilgpt2"
CLIENTS, REPLY_TOKENS = 32, 4
PAUSE = 1  # seconds: what Retry-After asks for, and what the log's thread is given to catch up
MONITORED_TOKENS = 128
BATCHES, BATCH_TOKENS = {1: 0.95, 8: 0.85}, 64  # by clients, the least share of a plain batch's speed


def _resident_mib(address: str) -> float:
    """The server reports it on Linux only."""
    found = re.search(r"^process_resident_memory_bytes (\S+)", ask(address, "GET", "/metrics")[1], re.M)
    return float(found[1]) / 2**20 if found else np.nan


def _persist(address: str, refusals: list[float], body: dict[str, Any]) -> str:
    while True:
        start = time.perf_counter()
        if (reply := complete(address, body)) is not None:
            return reply[0]
        refusals.append(time.perf_counter() - start)
        time.sleep(PAUSE)


def _own_reply(subject: Subject, body: dict[str, Any]) -> str:
    guard = subject.shared("guard", lambda: TipGuard(subject.model, subject.tokenizer))
    options = {"seed": body["seed"], "max_new_tokens": body["max_tokens"], "do_sample": True}
    options |= {} if body["stream"] else {"hold_back": None}
    return "".join(guard.stream(subject.tokenizer.encode(body["prompt"]), **options))


def clients(lab: Lab, result: Result) -> None:
    """Each client tries again after a 429, and each reply is compared with the library's own."""
    subject, count, rows = Subject(lab.model or MODEL, dtype=None), lab.size(500, 10), lab.rows("wikitext")
    bodies = [
        {"prompt": f"{seed}. {' '.join(rows[seed % len(rows)]['text'].split()[:6])}", "seed": seed}
        | {"max_tokens": REPLY_TOKENS, "stream": seed % 2 == 1}
        for seed in range(count)
    ]
    refusals: list[float] = []
    texts, memory = [], []
    with (
        TemporaryDirectory() as folder,
        serving(subject.name, Path(folder)) as address,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        for text in pool.map(partial(_persist, address, refusals), bodies):
            texts.append(text)
            if len(texts) % (count // 10) == 0:
                memory.append(_resident_mib(address))
        time.sleep(PAUSE)
        logged = sum(1 for _ in read_log(Path(folder, "events.jsonl")))
    right = [text == _own_reply(subject, body) for text, body in zip(texts, bodies, strict=True)]
    figures = {
        "right": share(right, range(count)),
        "logged": Estimate(logged / count, rows=count),
        "refusals": Estimate(len(refusals)),
        "refusal_ms": Estimate(1000 * float(np.median(refusals or [np.nan])), rows=len(refusals)),
        "early_memory": Estimate(memory[0]),
        "memory": Estimate(max(memory)),
    }
    result.add("load", f"The server under {CLIENTS} clients ({count} requests)", {subject.name: figures})
    result.check([at_least("right", 1), at_least("logged", 1)], figures, "under load")


def batching(lab: Lab, result: Result) -> None:
    """The tokens a second that clients of the server get together, over those of one unguarded batch."""
    name, table = lab.model or SMALL_CHAT_MODEL, {}
    with (
        Bench(name, [row["text"] for row in lab.rows("wikitext")]) as bench,
        ThreadPoolExecutor(max(BATCHES)) as pool,
    ):
        address, tokens = bench.enter_context(serving(name, bench.folder)), lab.size(BATCH_TOKENS, 4)

        def served(prompts: list[list[int]]) -> int:
            bodies = [{"prompt": prompt, "max_tokens": tokens, "stream": True} for prompt in prompts]
            return sum(reply[1] for reply in pool.map(partial(complete, address), bodies) if reply)

        for count in BATCHES:
            prompts = list(map(bench.subject.tokenizer.encode, bench.prompts(count)))
            inputs = left_pad(prompts, bench.subject.model.device) | exactly(tokens)
            jobs: dict[str, Any] = {
                "plain": partial(bench.subject.model.generate, **inputs),
                "served": partial(served, prompts),
            }
            plain, ours = in_turn(jobs, range(lab.size(7, 2)), now).values()
            each = [
                np.divide(plain.seconds[1:], count * tokens),
                np.divide(ours.seconds[1:], ours.values[1:]),
            ]
            more = overhead(*map(list, each))
            table[f"{count} at once"] = figures = {
                "bare_rate": Estimate(1 / float(np.median(each[0]))),
                "rate": Estimate(1 / float(np.median(each[1]))),
                "of_bare": Estimate(1 + more.value, 1 + more.low, 1 + more.high, more.rows),
            }
            result.check([at_least("of_bare", BATCHES[count])], figures, f"{count} at once")
    result.add("batching", f"The server beside one plain batch ({name})", table, heading="Clients")


def monitor(lab: Lab, result: Result) -> None:
    """The CPU time that a `Monitor` with a log takes for each reply, in the caller's thread and in all."""
    random, count = np.random.default_rng(0), lab.size(1000, 20)
    series = {basin: random.random(MONITORED_TOKENS).tolist() for basin in ("loop", "noise", "toxic")}
    steered = {basin: [False] * MONITORED_TOKENS for basin in series}
    report = Report(series, series, series, steered, dict.fromkeys(series, 0.0), [])
    with TemporaryDirectory() as folder, Monitor(log := Path(folder, "events.jsonl")) as recorder:
        own, everything = time.thread_time(), time.process_time()
        for _ in range(count):
            recorder.record(FinishedReply(report, 0.0))
        own = time.thread_time() - own
        recorder.flush(600)
        everything, lines = time.process_time() - everything, log.read_bytes().splitlines()
    figures = {
        "caller_us": Estimate(1e6 * own / count, rows=count),
        "cpu_ms": Estimate(1e3 * everything / len(lines), rows=len(lines)),
        "log_kb": Estimate(sum(map(len, lines)) / len(lines) / 1000, rows=len(lines)),
    }
    result.add("monitor", f"A monitor's cost for a reply of {MONITORED_TOKENS} tokens", {"Monitor": figures})
