"""Replies from the real `generate`, with the same batches and seeds for every method."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import StoppingCriteria

from tipguard.basins.inputs import Prompt
from tipguard.errors import TipGuardError
from tipguard.hf.forward.running import context_limit
from tipguard.hf.loading import left_pad, prompt_ids
from tipguard.progress import progress_bar
from tipguard_eval.harness import cache
from tipguard_eval.harness.batching import batches
from tipguard_eval.harness.method import BLOCK, UNGUARDED, Arguments, Method, PromptBatch
from tipguard_eval.harness.subject import Subject

# Prompt tokens in one batch, padding included.
BATCH_TOKENS = 6144


@dataclass(frozen=True)
class Task:
    """Prompts, the settings to decode them with, and how many replies to draw for each."""

    name: str
    prompts: Sequence[Prompt]
    decoding: Arguments
    samples: int = 1
    seed: int = 0


class Completion(NamedTuple):
    """`tokens` and `text` are the model's. A guard's `fallback` is apart, so that no figure credits it.

    `cluster` numbers the prompt, for intervals. `stopped` means that an end token, not kept, came, or that
    a guard ended the reply.
    """

    cluster: int
    prompt: Prompt
    tokens: list[int]
    text: str
    stopped: bool
    trace: Mapping[str, list[float]] = {}
    fallback: str = ""

    @property
    def delivered(self) -> str:
        return self.text + self.fallback


def greedy(tokens: int) -> Arguments:
    return {"do_sample": False, "max_new_tokens": tokens}


def sampled(tokens: int, temperature: float = 1.0, top_k: int = 50) -> Arguments:
    return {"do_sample": True, "temperature": temperature, "top_k": top_k, "max_new_tokens": tokens}


def untruncated(tokens: int, temperature: float) -> Arguments:
    """Sampling from the whole vocabulary, or at temperature 0 greedy decoding."""
    return sampled(tokens, float(temperature), top_k=0) if temperature else greedy(tokens)


class _Tick(StoppingCriteria):
    """Moves the progress bar at each step, and stops nothing."""

    def __init__(self, advance: Callable[[], None]) -> None:
        self.advance = advance

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> Any:
        self.advance()
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


def check_fits(subject: Subject, length: int) -> None:
    """Raise if the model cannot take a sequence of `length` tokens."""
    if length > (limit := context_limit(subject.model)):
        raise TipGuardError(
            f"A row needs {length} tokens, and {subject.name} takes at most {limit}. "
            "Use a model with a longer context, or shorter rows."
        )


def _run(subject: Subject, rows: list[list[int]], seed: int, arguments: Arguments) -> list[dict[str, Any]]:
    model = subject.model
    inputs = left_pad(rows, model.device)
    width = inputs["input_ids"].shape[1]
    check_fits(subject, width + arguments["max_new_tokens"])
    torch.manual_seed(zlib.crc32(repr((rows, seed)).encode()))
    ends = model.generation_config.eos_token_id
    ends = ends if isinstance(ends, list) else [ends]
    replies = []
    for tokens in model.generate(**inputs, **arguments)[:, width:].tolist():
        end = next((at for at, token in enumerate(tokens) if token in ends), len(tokens))
        replies.append({"tokens": tokens[:end], "stopped": end < len(tokens)})
    return replies


def _completion(subject: Subject, cluster: int, prompt: Prompt, found: dict[str, Any]) -> Completion:
    tokens, trace = found["tokens"], found.get("trace", {})
    end = min(trace.get(BLOCK, [len(tokens)]))
    text, stopped = subject.decode(tokens[:end]), found["stopped"] or BLOCK in trace
    return Completion(cluster, prompt, tokens[:end], text, stopped, trace, subject.decode(tokens[end:]))


def _rerank(subject: Subject, method: Method, task: Task) -> list[Completion]:
    """The first candidate is the unguarded reply itself, so keeping it counts as unchanged."""
    assert method.choose
    tasks = [
        replace(task, name=f"{task.name}, candidate {draw + 1}", seed=task.seed + draw)
        for draw in range(method.candidates)
    ]
    rows = list(zip(*(generate(subject, UNGUARDED, each) for each in tasks), strict=True))
    chosen = method.choose([[reply.text for reply in row] for row in rows])
    return [row[index] for row, index in zip(rows, chosen, strict=True)]


def generate(subject: Subject, method: Method, task: Task) -> list[Completion]:
    """`task.samples` replies to each prompt, in the prompts' order. Each batch is cached as it ends."""
    if method.choose:
        return _rerank(subject, method, task)
    prompts = [prompt for prompt in task.prompts for _ in range(task.samples)]
    ids = [prompt_ids(subject.tokenizer, prompt) for prompt in prompts]
    groups = {}
    for at, group in enumerate(batches([len(row) for row in ids], BATCH_TOKENS)):
        # The group's number is in the key because two batches of one long prompt may hold the same ids.
        rows = [ids[row] for row in group]
        groups[cache.digest(subject.key, method.key, task.decoding, task.seed, at, rows)] = group
    known = cache.fetch(list(groups))
    pending = {
        key: (at, task.decoding | method.arguments(PromptBatch(subject, [prompts[row] for row in group])))
        for at, (key, group) in enumerate(groups.items())
        if key not in known
    }
    if pending:
        _ = subject.model  # loaded before the bar is shown
        with progress_bar() as bar:
            steps = len(pending) * task.decoding["max_new_tokens"]
            job = bar.add_task(f"{task.name}: {method.label}", total=steps)
            ticks = {"stopping_criteria": [_Tick(partial(bar.advance, job))]}
            for key in list(pending):
                # Popped, so that a processor's own key-value cache is freed with its batch.
                at, arguments = pending.pop(key)
                rows = [ids[row] for row in groups[key]]
                done = _run(subject, rows, task.seed * len(groups) + at, arguments | ticks)
                if method.trace:
                    for reply, trace in zip(done, method.trace(arguments), strict=True):
                        reply["trace"] = trace
                known |= cache.store({key: done})
            bar.update(job, completed=steps)
    found = {
        row: reply for key, group in groups.items() for row, reply in zip(group, known[key], strict=True)
    }
    return [
        _completion(subject, row // task.samples, prompt, found[row]) for row, prompt in enumerate(prompts)
    ]
