"""Forecasting from prompts alone, before anything is generated."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch

from tipguard.basins.sampling import Sampling
from tipguard.control.reporting import Trace, build_reports
from tipguard.control.step import Controller
from tipguard.errors import TipGuardError
from tipguard.hf.loading import Model, Prompt, Tokenizer, prompt_ids
from tipguard.hf.prompts import as_prompts, naming
from tipguard.hf.running import context_limit, run_batched
from tipguard.monitor.report import Report


def default_sampling(model: Model) -> Sampling:
    """What `generate` would use for this model if given no settings."""
    config = model.generation_config
    settings = {name: getattr(config, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    given = {name: value for name, value in settings.items() if value is not None}
    return Sampling(bool(config.do_sample), **{"top_k": 50, **given})


def _encode(model: Model, tokenizer: Tokenizer, prompts: object) -> list[list[int]]:
    rows = []
    for index, prompt in enumerate(as_prompts(prompts)):
        with naming(f"Prompt {index}"):
            rows.append(prompt_ids(tokenizer, prompt))
        if len(rows[-1]) > context_limit(model):
            raise TipGuardError(
                f"Prompt {index} has {len(rows[-1]):,} tokens, and the model reads at most "
                f"{context_limit(model):,}. Shorten it."
            )
    return rows


def in_row(report: Report, row: int) -> Report:
    """`report` with its events in the caller's `row`, not in that of the batch."""
    return replace(report, events=[replace(event, row=row) for event in report.events])


def forecast(
    model: Model,
    tokenizer: Tokenizer,
    prompts: Prompt | Iterable[Prompt],
    controller_on: Callable[[torch.device], Controller],
) -> list[Report]:
    """For each prompt, the report of the first step of its reply."""
    rows = _encode(model, tokenizer, prompts)
    reports: dict[int, Report] = {}
    for batch, prompt, (states, scores, _) in run_batched(model, rows):
        controller = controller_on(scores.device)
        _, record, _ = controller.step(controller.start(prompt.to(scores.device), states), scores)
        reports.update(
            zip(batch, build_reports(controller, Trace.of([record]), [1] * len(batch)), strict=True)
        )
    return [in_row(reports[row], row) for row in range(len(rows))]
