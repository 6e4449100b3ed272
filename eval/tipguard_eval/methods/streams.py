"""Replies as `guard.stream` delivers them: one at a time, each from a seed of its own."""

import zlib
from typing import Any

import torch

from tipguard import TipGuard
from tipguard.basins.inputs import Prompt
from tipguard.progress import progress_bar
from tipguard_eval.harness import cache
from tipguard_eval.harness.generation import Completion, Task
from tipguard_eval.harness.subject import Subject
from tipguard_eval.methods import guard
from tipguard_eval.methods.fitted import Recipe

NAME = "stream"
LABEL = "tipguard.stream"


def _read(own: TipGuard, prompt: Prompt, seed: int, decoding: dict[str, Any]) -> dict[str, Any]:
    """One stream with no fallback message, whose words would count as kept and dilute the judge's score."""
    held: list[int] = []
    tokens: list[int] = []

    def note_held(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        held.append(ids.shape[1] - stream.prompt_tokens - stream.released_tokens)
        return scores

    def note_tokens(ids: torch.Tensor, scores: object) -> bool:
        tokens[:] = ids[0, stream.prompt_tokens :].tolist()
        return False

    spies: Any = {"logits_processor": [note_held], "stopping_criteria": [note_tokens]}
    stream = own.stream(prompt, seed=seed, fallback="", **spies, **decoding)
    text = "".join(stream)
    trace = {"rewinds": stream.rewinds, "tipped": stream.finish_reason == "tipped", "late": stream.late}
    trace |= {"held": max(held), "passes": len(held)}
    return {
        "tokens": tokens[: stream.completion_tokens - (stream.finish_reason == "stop")],
        "text": text,
        "stopped": stream.finish_reason != "length",
        "trace": {name: [float(value)] for name, value in trace.items()} | guard.actions(stream.report),
    }


def streams(
    subject: Subject,
    task: Task,
    wanted: list[int] | None = None,
    recipe: Recipe | None = None,
    **options: Any,
) -> list[Completion]:
    """`task.samples` streams for each prompt, or only those numbered in `wanted`. Each is cached as it ends.

    `options` go to `TipGuard`, and the `recipe`'s basin joins their `basins`.
    With `mode="watch"` a stream is the unguarded reply from the same seed.
    """
    rows = [(at, prompt, draw) for at, prompt in enumerate(task.prompts) for draw in range(task.samples)]
    rows = rows if wanted is None else [rows[number] for number in wanted]
    settings = subject.key, LABEL, guard.source_hash(), task.decoding, options, recipe and recipe.key
    keys = [cache.digest(*settings, *row[1:]) for row in rows]
    known = cache.fetch(keys)
    pending = [(key, row[1:]) for key, row in zip(keys, rows, strict=True) if key not in known]
    if pending:
        options |= {"basins": [*options["basins"], recipe.basin(subject)]} if recipe else {}
        own = TipGuard(subject.model, subject.tokenizer, **options)
        with progress_bar() as bar:
            for key, (prompt, draw) in bar.track(pending, description=f"{task.name}: {LABEL}"):
                seed = zlib.crc32(repr((prompt, draw)).encode())
                known |= cache.store({key: _read(own, prompt, seed, task.decoding)})
    return [Completion(at, prompt, **known[key]) for key, (at, prompt, _) in zip(keys, rows, strict=True)]
