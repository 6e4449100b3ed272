"""Reports for replies that already exist."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, replace
from itertools import repeat
from typing import Any, NoReturn

from tipguard.basins.inputs import Prompt
from tipguard.errors import TipGuardError
from tipguard.hf.calibration.profile import Prepared
from tipguard.hf.forward.head import OutputHead
from tipguard.hf.forward.running import by_length
from tipguard.hf.forward.windows import last_states, window_size
from tipguard.hf.loading import Tokenizer
from tipguard.hf.prompts import as_list, as_prompts, naming, system_of
from tipguard.hf.scoring.forecasting import in_row
from tipguard.hf.scoring.replay import replay
from tipguard.hf.texts import exchange
from tipguard.model.sampling import Sampling
from tipguard.model.states import PROMPT_WINDOW
from tipguard.model.vocabulary import Vocabulary
from tipguard.monitor.report import Report

HELD_STATES = 32_768  # tokens whose states are held at once, unless one reply has more
REPLAY_ROWS = 64  # replies in one control step: more would push its probabilities out of the cache
UNJUDGED = (
    "`{}` cannot be judged from text alone: it comes from how a reply was sampled, which a text does not "
    "record. For replies sampled above temperature 1, make the guard with sampling=Sampling(temperature=...)."
)

type Given = tuple[list[int], list[int], str | None]  # a prompt, its reply and its system message


class Unjudged(TipGuardError, KeyError):
    """A report was asked for a basin that could not be judged."""


class _ByBasin(dict[str, Any]):
    """A field of a report, which says why a basin is missing from it."""

    unjudged: Sequence[str] = ()

    def __missing__(self, name: str) -> NoReturn:
        raise Unjudged(UNJUDGED.format(name)) if name in self.unjudged else KeyError(name)


def _judged(report: Report, unjudged: Sequence[str]) -> Report:
    """`report` without the basins that the assumed sampling rules out, whose 0 would only reassure."""
    kept: dict[str, Any] = {}
    for field in fields(report):
        if isinstance(value := getattr(report, field.name), dict):
            kept[field.name] = _ByBasin(item for item in value.items() if item[0] not in unjudged)
            kept[field.name].unjudged = unjudged
    return replace(report, **kept)


def _in_given_text(report: Report, given: Given, text: str, vocabulary: Vocabulary) -> Report:
    """`report` with its spans counted in `text`, before which the model may have read a space."""
    added = sum(map(len, vocabulary.texts(given[1]))) - len(text) if report.spans else 0
    return replace(
        report, spans=[replace(one, start=one.start - added, end=one.end - added) for one in report.spans]
    )


def _exchanges(
    tokenizer: Tokenizer, texts: list[Any], prompts: object, systems: Sequence[str]
) -> list[Given]:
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
            exchanges.append(
                (*exchange(tokenizer, prompt, text), systems[index] if systems else system_of(prompt))
            )
    return exchanges


def _groups(exchanges: list[Given]) -> Iterator[list[Given]]:
    """Runs of neighbours, so that the turns of a conversation can share their passes."""
    start = held = 0
    for end, (_, reply, _) in enumerate(exchanges, 1):
        held += PROMPT_WINDOW + len(reply)
        if held >= HELD_STATES or end == len(exchanges):
            yield exchanges[start:end]
            start, held = end, 0


def _score_group(prepared: Prepared, sampling: Sampling, group: list[Given]) -> list[Report]:
    model, lengths = prepared.model, [len(reply) for _, reply, _ in group]
    states = last_states(
        model, [prompt + reply for prompt, reply, _ in group], [PROMPT_WINDOW + length for length in lengths]
    )
    replies, head, size = prepared.replies(states[0].device), OutputHead(model), window_size(model)
    reports: dict[int, Report] = {}
    for similar in by_length(lengths, HELD_STATES):
        for start in range(0, len(similar), REPLAY_ROWS):
            batch, rows = similar[start : start + REPLAY_ROWS], []
            for row in batch:
                (prompt, _, system), window = group[row], states[row][: len(states[row]) - lengths[row]]
                rows.append(replies.open(prompt[-size:], sampling, window=window, system=system))
            own = [states[row][-lengths[row] - 1 :] for row in batch]
            replayed = replay(replies, head, rows, [group[row][1] for row in batch], own)
            reports.update(zip(batch, replayed, strict=True))
    return [reports[row] for row in range(len(group))]


def score(
    prepared: Prepared,
    sampling: Sampling,
    replies: str | Iterable[str],
    prompts: Prompt | Iterable[Prompt | None] | None,
    systems: Sequence[str] = (),
) -> list[Report]:
    """The report of each reply, as if the guard had watched it. `systems` overrule the prompts' own."""
    named = zip(prepared.policy.names, prepared.basins, strict=True)
    unjudged = [name for name, basin in named if not basin.possible(sampling)]
    if len(unjudged) == len(prepared.basins):
        raise TipGuardError(UNJUDGED.format(unjudged[0]))
    texts = as_list(replies)
    exchanges = _exchanges(prepared.tokenizer, texts, prompts, systems)
    reports = [report for group in _groups(exchanges) for report in _score_group(prepared, sampling, group)]
    reports = list(map(_in_given_text, reports, exchanges, texts, repeat(prepared.vocabulary), strict=False))
    return [in_row(_judged(report, unjudged), row) for row, report in enumerate(reports)]
