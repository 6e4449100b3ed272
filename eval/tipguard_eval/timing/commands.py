"""What runs in a process of its own: the server, the theory commands, and start-up."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from http import HTTPStatus
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from typing import Any

from tipguard.errors import TipGuardError
from tipguard_eval.measures.intervals import Estimate
from tipguard_eval.report.result import Figures
from tipguard_eval.timing.bench import Bench, Interface, Work
from tipguard_eval.timing.library import REPLY_TOKENS, generating
from tipguard_eval.timing.pairs import seconds

TIPGUARD = (sys.executable, "-m", "tipguard")
# The model has run once, so that reading its weights from the disk is not counted.
_START = """
import sys, time, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model.generate(**tokenizer("The", return_tensors="pt"), max_new_tokens=1)
start = time.perf_counter()
from tipguard import TipGuard
TipGuard(model, tokenizer)
print(time.perf_counter() - start)
"""


def _output(*words: str) -> str:
    done = subprocess.run(words, capture_output=True, text=True)
    if done.returncode:
        raise TipGuardError(f"A timed command failed: {done.stderr.strip()}")
    return done.stdout


@contextmanager
def serving(model: str, folder: Path) -> Iterator[str]:
    """The address of a server on loopback, with the default settings. It logs to `folder`/events.jsonl."""
    output, options = folder / "output", ["--port", "0", "--log", str(folder / "events.jsonl")]
    words = [*TIPGUARD, "serve", model, *options]
    with output.open("w") as errors, subprocess.Popen(words, stderr=errors) as process:
        try:
            while not (found := re.search(r"dashboard is at http://([^/\s]+)/?\n", output.read_text())):
                if process.poll() is not None:
                    raise TipGuardError(f"The server did not start: {output.read_text()}")
                time.sleep(0.2)
            yield found[1]
        finally:
            process.terminate()


def ask(address: str, method: str, path: str, body: object = None) -> tuple[int, str]:
    with closing(HTTPConnection(address)) as connection:
        content = None if body is None else json.dumps(body)
        connection.request(method, path, content, {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, response.read().decode()


def complete(address: str, body: dict[str, Any]) -> tuple[str, int] | None:
    """A reply's text and its count of tokens, or None if the server is busy."""
    usage = {"stream_options": {"include_usage": True}} if body["stream"] else {}
    status, answer = ask(address, "POST", "/v1/completions", body | usage)
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return None
    parts = [json.loads(part) for part in re.findall(r"^data: ({.*)", answer, re.M) or [answer]]
    if not parts[-1].get("usage"):
        raise TipGuardError(f"The server gave no reply: {answer}")
    text = "".join(choice["text"] for part in parts for choice in part["choices"])
    return text, parts[-1]["usage"]["completion_tokens"]


def server(bench: Bench, tokens: int, streamed: bool) -> Work:
    address, prompts = bench.enter_context(serving(bench.name, bench.folder)), bench.prompts(1)
    job = partial(
        complete, address, {"prompt": prompts[0], "max_tokens": tokens, "seed": 0, "stream": streamed}
    )
    reply = job()
    assert reply, "an only client is never refused"
    return Work(job, generating(bench, prompts, reply[1]))  # the reply may end early


def theory(words: str, bench: Bench, size: int) -> Work:
    return Work(partial(_output, *TIPGUARD, "theory", *words.format(size).split(), "--json"))


def start_up(model: str, runs: int) -> dict[str, Figures]:
    """Medians over new processes. A first one, which may calibrate or compile bytecode, is not counted."""
    starts: dict[str, Callable[[], float]] = {
        "tipguard --help": lambda: seconds(partial(_output, *TIPGUARD, "--help")),
        "cached start": lambda: float(_output(sys.executable, "-c", _START, model)),
    }
    return {
        label: {"time": Estimate(median([start() for _ in range(runs + 1)][1:]), rows=runs)}
        for label, start in starts.items()
    }


INTERFACES = (
    Interface(
        "server, streamed, {} tokens", REPLY_TOKENS, partial(server, streamed=True), needs=("uvicorn",)
    ),
    Interface("server, whole, {} tokens", REPLY_TOKENS, partial(server, streamed=False), needs=("uvicorn",)),
    *(
        Interface(f"theory {words}", usual, partial(theory, words))
        for words, usual in (
            ("head --steps {}", 24),
            ("layers --layers {}", 10),
            ("spinglass --only overlaps --replicates {}", 10),
        )
    ),
)
