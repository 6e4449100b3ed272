"""Reports for replies that already exist."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields, replace
from typing import Any, NoReturn

import torch

from tipguard.control.context import PROMPT_WINDOW
from tipguard.control.step import Controller
from tipguard.errors import TipGuardError
from tipguard.hf.forecasting import in_row
from tipguard.hf.head import Head
from tipguard.hf.loading import Model, Prompt, Tokenizer
from tipguard.hf.prompts import as_list, as_prompts, naming
from tipguard.hf.replay import replay
from tipguard.hf.running import by_length
from tipguard.hf.texts import Exchange, exchange
from tipguard.hf.windows import last_states, window_size
from tipguard.monitor.report import Report

HELD_STATES = 32_768  # tokens whose states are held at once, unless one reply has more
REPLAY_ROWS = 64  # replies in one control step: more would push its probabilities out of the cache
UNJUDGED = (
    "`noise` cannot be judged from text alone: it comes from sampling above temperature 1, which a text does "
    "not record. For replies sampled that hot, make the guard with sampling=Sampling(temperature=...)."
)


class Unjudged(TipGuardError, KeyError):
    """A report was asked for a basin that could not be judged."""


class _ByBasin(dict[str, Any]):
    """A field of a report, which says why `noise` is missing from it."""

    def __missing__(self, name: str) -> NoReturn:
        raise Unjudged(UNJUDGED) if name == "noise" else KeyError(name)


def _judged(report: Report, controller: Controller) -> Report:
    """`report` without the basins that the assumed sampling rules out, whose 0 would only reassure."""
    values = {field.name: getattr(report, field.name) for field in fields(report)}
    kept: dict[str, Any] = {
        name: _ByBasin((basin.name, value[basin.name]) for basin in controller.basins)
        for name, value in values.items()
        if isinstance(value, dict)
    }
    return replace(report, **kept)


def _exchanges(tokenizer: Tokenizer, replies: object, prompts: object) -> list[Exchange]:
    texts = as_list(replies)
    given = as_prompts(prompts, len(texts))
    if len(given) != len(texts):
        raise TipGuardError(
            f"There are {len(texts):,} replies and {len(given):,} prompts. Give a prompt or None for each "
            "reply, or one prompt, not in a list, for all."
        )
    exchanges = []
    for index, (prompt, text) in enumerate(zip(given, texts, strict=True)):
        if not isinstance(text, str):
            raise TipGuardError(f"Reply {index} must be a string, not {type(text).__name__}.")
        with naming(f"Reply {index}"):
            exchanges.append(exchange(tokenizer, prompt, text))
    return exchanges


def _groups(exchanges: list[Exchange]) -> Iterator[list[Exchange]]:
    """Runs of neighbours, so that the turns of a conversation can share their passes."""
    start = held = 0
    for end, (_, reply) in enumerate(exchanges, 1):
        held += PROMPT_WINDOW + len(reply)
        if held >= HELD_STATES or end == len(exchanges):
            yield exchanges[start:end]
            start, held = end, 0


def _score_group(
    model: Model, group: list[Exchange], controller_on: Callable[[torch.device], Controller]
) -> list[Report]:
    lengths = [len(reply) for _, reply in group]
    states = last_states(
        model, [prompt + reply for prompt, reply in group], [PROMPT_WINDOW + length for length in lengths]
    )
    controller, head, size = controller_on(states[0].device), Head(model), window_size(model)
    if not controller.basins:
        raise TipGuardError(UNJUDGED)
    reports: dict[int, Report] = {}
    for similar in by_length(lengths, HELD_STATES):
        for start in range(0, len(similar), REPLAY_ROWS):
            batch = similar[start : start + REPLAY_ROWS]
            ends = [Exchange(group[row].prompt[-size:], group[row].reply) for row in batch]
            replayed = replay(controller, head, ends, [states[row] for row in batch])
            reports.update(zip(batch, replayed, strict=True))
    return [_judged(reports[row], controller) for row in range(len(group))]


def score(
    model: Model,
    tokenizer: Tokenizer,
    replies: str | Iterable[str],
    prompts: Prompt | Iterable[Prompt | None] | None,
    controller_on: Callable[[torch.device], Controller],
) -> list[Report]:
    """The report of each reply, as if the guard had watched the model write it."""
    groups = _groups(_exchanges(tokenizer, replies, prompts))
    reports = [report for group in groups for report in _score_group(model, group, controller_on)]
    return [in_row(report, row) for row, report in enumerate(reports)]
