"""What runs in a process of its own: the server, the theory commands, and start-up."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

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


def server(bench: Bench, tokens: int, streamed: bool) -> Work:
    address, prompts = bench.enter_context(serving(bench.name, bench.folder)), bench.prompts(1)
    body = {"prompt": prompts[0], "max_tokens": tokens, "seed": 0, "stream": streamed}
    body |= {"stream_options": {"include_usage": True}} if streamed else {}

    def complete() -> int:
        with closing(HTTPConnection(address)) as connection:
            connection.request(
                "POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"}
            )
            answer = connection.getresponse().read().decode()
        if not (counts := re.findall(r'"completion_tokens": ?(\d+)', answer)):
            raise TipGuardError(f"The server gave no reply: {answer}")
        return int(counts[-1])

    return Work(complete, generating(bench, prompts, complete()))  # the reply may end early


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
