"""Forecasting from prompts alone, before anything is generated."""

from collections.abc import Iterable
from dataclasses import replace

from tipguard.basins.inputs import Prompt
from tipguard.errors import TipGuardError
from tipguard.hf.calibration.profile import Prepared
from tipguard.hf.forward.running import context_limit, run_batched
from tipguard.hf.loading import Model, prompt_ids
from tipguard.hf.prompts import as_prompts, naming, system_of
from tipguard.model.sampling import Sampling
from tipguard.model.states import PROMPT_WINDOW
from tipguard.monitor.report import Report


def default_sampling(model: Model) -> Sampling:
    """What `generate` would use for this model if given no settings."""
    return Sampling.of(model.generation_config, top_k=50)


def _encode(prepared: Prepared, index: int, prompt: Prompt) -> list[int]:
    with naming(f"Prompt {index}"):
        ids = prompt_ids(prepared.tokenizer, prompt)
    if len(ids) > (limit := context_limit(prepared.model)):
        raise TipGuardError(
            f"Prompt {index} has {len(ids):,} tokens, and the model reads at most {limit:,}. Shorten it."
        )
    return ids


def in_row(report: Report, row: int) -> Report:
    """`report` with its events in the caller's `row`, not in that of the batch."""
    return replace(report, events=[replace(event, row=row) for event in report.events])


def forecast(prepared: Prepared, sampling: Sampling, prompts: Prompt | Iterable[Prompt]) -> list[Report]:
    """For each prompt, the report of the first step of its reply."""
    given = as_prompts(prompts)
    ids = [_encode(prepared, index, prompt) for index, prompt in enumerate(given)]
    reports: dict[int, Report] = {}
    for batch, (tapped, scores, _) in run_batched(prepared.model, ids):
        replies, states = prepared.replies(scores.device), tapped.states(slice(-PROMPT_WINDOW, None))
        rows = [
            replies.open(ids[index], sampling, window=window, system=system_of(given[index]))
            for index, window in zip(batch, states, strict=True)
        ]
        replies.step(rows, scores.new_zeros(len(rows)).long(), states[:, -1].to(scores.device), scores)
        reports.update(zip(batch, replies.reports(rows), strict=True))
    return [in_row(reports[row], row) for row in range(len(ids))]
