"""Forecasting from prompts alone, before anything is generated."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from tipguard.basins.sampling import Sampling
from tipguard.control.reporting import Trace, build_reports
from tipguard.control.step import Controller
from tipguard.errors import TipGuardError
from tipguard.hf.loading import Model, Prompt, Tokenizer, left_pad, prompt_ids
from tipguard.hf.running import context_limit, padded, run
from tipguard.monitor.report import Report

BATCH_TOKENS = 2048  # per forward pass, unless one prompt is longer


def default_sampling(model: Model) -> Sampling:
    """What `generate` would use for this model if given no settings."""
    config = model.generation_config
    settings = {name: getattr(config, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    given = {name: value for name, value in settings.items() if value is not None}
    return Sampling(bool(config.do_sample), **{"top_k": 50, **given})


def _encode(model: Model, tokenizer: Tokenizer, prompts: Any) -> list[list[int]]:
    given: list[Any] = (
        list(prompts) if isinstance(prompts, Iterable) and not isinstance(prompts, str) else [prompts]
    )
    if given and all(isinstance(message, Mapping) for message in given):
        given = [given]
    rows = []
    for index, prompt in enumerate(given):
        is_chat = isinstance(prompt, Sequence) and prompt and all(isinstance(one, Mapping) for one in prompt)
        if not (isinstance(prompt, str) or is_chat):
            raise TipGuardError(f"Prompt {index} must be a string or a list of chat messages.")
        rows.append(prompt_ids(tokenizer, prompt))
        if len(rows[-1]) > context_limit(model):
            raise TipGuardError(
                f"Prompt {index} has {len(rows[-1]):,} tokens, and the model reads at most "
                f"{context_limit(model):,}. Shorten it."
            )
    return rows


def forecast(
    model: Model,
    tokenizer: Tokenizer,
    prompts: Prompt | Iterable[Prompt],
    controller_on: Callable[[torch.device], Controller],
) -> list[Report]:
    """For each prompt, the report of the first step of its reply."""
    rows = _encode(model, tokenizer, prompts)
    waiting = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
    reports: dict[int, Report] = {}
    while len(reports) < len(rows):
        done = len(reports)
        batch = waiting[done : done + max(1, BATCH_TOKENS // len(rows[waiting[done]]))]
        prompt = padded(left_pad([rows[index] for index in batch], torch.device("cpu")))
        states, scores, _ = run(model, prompt)
        controller = controller_on(scores.device)
        _, record, _ = controller.step(controller.start(prompt.to(scores.device), states), scores)
        for index, report in zip(
            batch, build_reports(controller, Trace.of([record]), [1] * len(batch)), strict=True
        ):
            reports[index] = replace(report, events=[replace(event, row=index) for event in report.events])
    return [reports[index] for index in range(len(rows))]
