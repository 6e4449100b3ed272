"""Measures a real `tipguard serve` on loopback, for docs/deploying.md. Linux only, for its memory figure.

python scripts/measure_server.py load distilgpt2
python scripts/measure_server.py monitor
"""

import json
import re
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

from tipguard import Monitor, Report, TipGuard, read_log
from tipguard.cli.options import quiet_transformers
from tipguard.hf.loading import load_model
from tipguard.monitor.reply import Reply
from tipguard_eval.timing.commands import serving

OPENINGS = (
    "The history of the bridge began in",
    "To make good bread, first",
    "The report on the river found",
)

app = typer.Typer(help=__doc__, add_completion=False)


@contextmanager
def connected(model: str) -> Iterator[tuple[httpx.Client, Path]]:
    """A client of a new server, and that server's event log."""
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(model, Path(folder)) as address,
        httpx.Client(base_url=f"http://{address}", timeout=600, trust_env=False) as client,
    ):
        yield client, Path(folder, "events.jsonl")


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

    with connected(model) as (client, log), ThreadPoolExecutor(clients) as pool:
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
