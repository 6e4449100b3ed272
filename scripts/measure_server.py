"""Measures a real `tipguard serve` on loopback, for docs/deploying.md. Linux only, for its memory figure.

python scripts/measure_server.py speed gpt2
python scripts/measure_server.py load distilgpt2
python scripts/measure_server.py monitor
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import typer

from tipguard import Monitor, Report, TipGuard
from tipguard.cli.options import quiet_transformers
from tipguard.hf.loading import left_pad, load_model
from tipguard.monitor.monitor import Reply, read_log
from tipguard_eval.benchmarks.speed import overhead

OPENINGS = (
    "The history of the bridge began in",
    "To make good bread, first",
    "The report on the river found",
)

app = typer.Typer(help=__doc__, add_completion=False)


@contextmanager
def serving(model: str) -> Iterator[tuple[httpx.Client, Path]]:
    """A server with the default settings and an event log."""
    with tempfile.TemporaryDirectory() as folder:
        log, output = Path(folder, "events.jsonl"), Path(folder, "output")
        words = [sys.executable, "-m", "tipguard", "serve", model, "--port", "0", "--log", str(log)]
        with output.open("w") as errors, subprocess.Popen(words, stderr=errors) as server:
            try:
                while not (found := re.search(r"dashboard is at (\S+)\n", output.read_text())):
                    if server.poll() is not None:
                        sys.exit(output.read_text())
                    time.sleep(0.2)
                with httpx.Client(base_url=found[1], timeout=600, trust_env=False) as client:
                    yield client, log
            finally:
                server.terminate()


def gauge(client: httpx.Client, name: str) -> float:
    return float(re.findall(rf"^{name} (\S+)", client.get("/metrics").text, re.M)[0])


def complete(client: httpx.Client, body: dict[str, Any]) -> tuple[str, int] | None:
    """The reply's text and its count of tokens, or None for a 429."""
    response = client.post("/v1/completions", json=body | {"stream_options": {"include_usage": True}})
    if response.status_code == 429:
        return None
    text = response.raise_for_status().text
    parts = [json.loads(part) for part in re.findall(r"^data: ({.*)", text, re.M) or [text]]
    reply = "".join(choice["text"] for part in parts for choice in part["choices"])
    return reply, parts[-1]["usage"]["completion_tokens"]


@app.command()
def speed(model: str, tokens: int = 128, pairs: int = 8) -> None:
    """One client's tokens per second, as a share of bare `generate`'s, in alternate runs of equal length."""
    bare, tokenizer = load_model(model)

    def generate(prompt: str, count: int) -> tuple[float, float]:
        inputs = left_pad([tokenizer.encode(prompt)], bare.device)
        wall, cpu = time.perf_counter(), time.process_time()
        bare.generate(**inputs, do_sample=True, min_new_tokens=count, max_new_tokens=count)
        return time.perf_counter() - wall, time.process_time() - cpu

    with serving(model) as (client, _):
        complete(client, {"prompt": OPENINGS[0]})
        generate(OPENINGS[0], 16)
        runs: dict[str, list[tuple[float, float]]] = {"bare": [], "streamed": [], "whole": []}
        total = 0
        for pair in range(pairs):
            prompt = OPENINGS[pair % len(OPENINGS)]
            for way in ("streamed", "whole")[:: 1 if pair % 2 else -1]:
                body = {"prompt": prompt, "max_tokens": tokens, "seed": pair, "stream": way == "streamed"}
                cpu, wall = gauge(client, "process_cpu_seconds_total"), time.perf_counter()
                _, count = complete(client, body) or sys.exit("The server was busy.")
                runs[way].append(
                    (time.perf_counter() - wall, gauge(client, "process_cpu_seconds_total") - cpu)
                )
                if len(runs["bare"]) == pair:  # between the two, so that each is as often before it as after
                    runs["bare"].append(generate(prompt, count))
                    total += count
    for column, clock in enumerate(("wall", "CPU")):
        seconds = {way: [run[column] for run in times] for way, times in runs.items()}
        print(f"By {clock} time, bare generate: {total / sum(seconds['bare']):.1f} tokens/s")
        for way in ("streamed", "whole"):
            share = overhead(seconds["bare"], seconds[way])
            print(f"  {way}: {1 + share.value:.1%} of it ({1 + share.low:.1%} to {1 + share.high:.1%})")


@app.command()
def load(model: str, clients: int = 32, requests: int = 500, tokens: int = 4) -> None:
    """Many clients at once. Each retries after a 429, and each reply is compared with the library's own."""
    bodies: list[dict[str, Any]] = [
        {
            "prompt": f"{number}. {OPENINGS[number % 3]}",
            "seed": number,
            "max_tokens": tokens,
            "stream": number % 2 == 1,
        }
        for number in range(requests)
    ]
    refusals: list[float] = []
    memory, texts = [], []

    def ask(body: dict[str, Any]) -> str:
        while True:
            start = time.perf_counter()
            if (reply := complete(client, body)) is not None:
                return reply[0]
            refusals.append(time.perf_counter() - start)
            time.sleep(1)  # as Retry-After asks

    with serving(model) as (client, log), ThreadPoolExecutor(clients) as pool:
        for text in pool.map(ask, bodies):
            texts.append(text)
            if len(texts) % max(requests // 10, 1) == 0:
                memory.append(round(gauge(client, "process_resident_memory_bytes") / 2**20))
        time.sleep(1)  # for the log's thread
        logged = sum(1 for _ in read_log(log))
    bare, tokenizer = load_model(model)
    guard, right = TipGuard(bare, tokenizer), 0
    for body, text in zip(bodies, texts, strict=True):
        options = {"seed": body["seed"], "max_new_tokens": tokens, "do_sample": True}
        options |= {} if body["stream"] else {"hold_back": None}
        right += text == "".join(guard.stream(tokenizer.encode(body["prompt"]), **options))
    print(f"{right} of {requests} replies are right; {len(set(texts))} are distinct; {logged} are in the log")
    print(f"{len(refusals)} tries got a 429, in a median of {1000 * np.median(refusals or [np.nan]):.0f} ms")
    print(f"Resident MiB after each tenth of the replies: {memory}")


@app.command()
def monitor(tokens: int = 128, replies: int = 1000) -> None:
    """The CPU time that a `Monitor` with a log takes for each reply, in the caller's thread and in all."""
    random = np.random.default_rng(0)
    series = {basin: random.random(tokens).tolist() for basin in ("loop", "noise", "toxic")}
    report = Report(
        series, series, series, {basin: [False] * tokens for basin in series}, dict.fromkeys(series, 0.0), []
    )
    with tempfile.TemporaryDirectory() as folder, Monitor(log := Path(folder, "events.jsonl")) as recorder:
        own, everything = time.thread_time(), time.process_time()
        for _ in range(replies):
            recorder.record(Reply(report, 0.0))
        own = time.thread_time() - own
        recorder.flush(600)
        everything, written = time.process_time() - everything, len(log.read_bytes().splitlines())
        print(f"{1e6 * own / replies:.0f} µs in the caller, {1e3 * everything / written:.2f} ms in all")
        print(f"{log.stat().st_size / written / 1000:.1f} kB of log for each of {written} replies")


if __name__ == "__main__":
    quiet_transformers()
    app()
