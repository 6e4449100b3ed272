"""Good and bad examples to fit a basin on: one labelled table, or a file for each side."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tipguard.errors import TipGuardError
from tipguard.reading.columns import PAIRS, Layout, Names, find, listed
from tipguard.reading.labels import QUESTIONS, as_label, sides
from tipguard.reading.messages import Prompt, as_text
from tipguard.reading.rows import Problem, Row
from tipguard.reading.text import kind_of, read_text, refuse_large
from tipguard.reading.transcripts import MAX_REPLY, as_transcript

MAX_EXAMPLES = 200_000  # in one file
PROBLEMS_SHOWN = 5
LABEL: Names = (("label", "labels"), ("class", "verdict", "side", *QUESTIONS))
KNOWN = {name for names in (*LABEL, *PAIRS) for name in names}


class Example(NamedTuple):
    path: Path
    line: int
    prompt: Prompt | None
    reply: str


@dataclass
class Examples:
    good: list[Example] = field(default_factory=list)
    bad: list[Example] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # the places of rows with no reply or no label


class _Labelled(NamedTuple):
    example: Example
    column: str
    label: str


@dataclass(frozen=True)
class Labels:
    """What the user said of the labels."""

    column: str | None = None
    good: Sequence[str] = ()
    bad: Sequence[str] = ()


def _example(path: Path, layout: Layout, row: Row) -> Example:
    """In a conversation, the example is the assistant's last turn."""
    transcript = as_transcript(layout, row)
    spoken = [at for at, turn in enumerate(transcript.turns) if turn.role == "assistant" and turn.text]
    column = layout.reply_in(row.cells)
    if not spoken or (column and (column != "text" or transcript.history) and not row.cells[column]):
        return Example(path, row.line, transcript.prompt, transcript.reply or "")
    before = [turn.message() for turn in transcript.turns[: spoken[-1]]]
    return Example(path, row.line, before or None, transcript.turns[spoken[-1]].text)


def _plan(layout: Layout, labels: Labels, columns: Collection[str]) -> str | tuple[str, str]:
    """The label's column, or else the columns of the good and of the bad replies."""
    pair = next((pair for pair in PAIRS if set(pair) <= set(columns)), None)
    if pair and not (labels.column or layout.reply_in(columns)):
        layout.prompt_in(columns)
        return pair
    if (label := find(columns, LABEL, labels.column, "--label-column")) is None:
        raise TipGuardError(
            f"has no column 'label'. Its columns are {listed(columns)}. Name the labels' with --label-column."
        )
    return label


def _check(layout: Layout, labels: Labels, columns: Collection[str]) -> None:
    if labels.column or layout.reply or not any(set(pair) <= set(columns) for pair in PAIRS):
        layout.require(columns)
    _plan(layout, labels, columns)


def _labelled(path: Path, layout: Layout, labels: Labels, row: Row) -> list[_Labelled]:
    plan = _plan(layout, labels, row.cells)
    if isinstance(plan, str):
        return [_Labelled(_example(path, layout, row), plan, as_label(as_text(row.cells[plan], "label")))]
    both = [
        _Labelled(_example(path, Layout(column, layout.prompt), row), "", side)
        for column, side in zip(plan, ("good", "bad"), strict=True)
    ]
    return [one for one in both if one.example.reply.strip()]  # one column may be the longer


def _whole(path: Path, rows: Iterable[list[_Labelled] | Problem], skipped: list[str]) -> list[_Labelled]:
    """Every example. A row that cannot be read is an error, since leaving it out would change the basin."""
    found: list[_Labelled] = []
    problems: list[Problem] = []
    size = 0
    for row in rows:
        if isinstance(row, Problem):
            problems.append(row)
            if len(problems) == PROBLEMS_SHOWN:
                break
            continue
        for one in row:
            size += len(one.example.reply) + len(str(one.example.prompt))
            if one.label and one.example.reply.strip():
                found.append(one)
            else:
                skipped.append(f"{path}, line {one.example.line}")
        refuse_large(path, size)
        if len(found) > MAX_EXAMPLES:
            raise TipGuardError(f"{path} holds over {MAX_EXAMPLES:,} examples. Give a sample of them.")
    if problems:
        raise TipGuardError("\n".join(f"{path}, {problem}" for problem in problems))
    if not found:
        raise TipGuardError(f"{path} holds no examples. Each needs a reply and, in a table, a label.")
    return found


def read_examples(path: Path, layout: Layout, labels: Labels) -> Examples:
    """A table with a label for each reply, or with a column of good replies and one of bad."""
    examples = Examples()
    rows = layout.read(
        path,
        partial(_check, layout, labels),
        partial(_labelled, path, layout, labels),
        {*KNOWN, labels.column or ""},
    )
    found = _whole(path, rows, examples.skipped)
    lines = {(one.column, one.label): one.example.line for one in reversed(found)}
    try:
        is_bad = sides(lines, labels.good, labels.bad)
    except TipGuardError as error:
        raise TipGuardError(f"{path} {error}") from error
    for example, column, label in found:
        (examples.bad if is_bad[column, label] else examples.good).append(example)
    if not (examples.good and examples.bad):
        raise TipGuardError(f"{path} has no {'bad' if examples.good else 'good'} examples. Give both kinds.")
    return examples


def _one_side(path: Path, layout: Layout) -> Iterator[list[_Labelled] | Problem]:
    if kind_of(path) not in (".txt", ".text", ".md", ""):
        yield from layout.read(
            path, layout.require, lambda row: [_Labelled(_example(path, layout, row), "", "any")]
        )
        return
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if len(line) > MAX_REPLY:
            yield Problem(number, f"has over {MAX_REPLY:,} characters. Put one reply on each line.")
        elif line.strip():
            yield [_Labelled(Example(path, number, None, line.strip()), "", "any")]


def read_sides(good: Path, bad: Path, layout: Layout) -> Examples:
    """Two files, each plain text with a reply on each line, or a table that needs no labels."""
    examples = Examples()
    for path, side in ((good, examples.good), (bad, examples.bad)):
        side += [one.example for one in _whole(path, _one_side(path, layout), examples.skipped)]
    return examples
