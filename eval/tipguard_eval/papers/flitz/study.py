"""The Flitz study's data (George et al., arXiv:2505.02879), from the authors' workbooks or tidy tables."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tipguard.errors import TipGuardError
from tipguard_eval.papers.tables import Record, read_sheet, read_table

HUMAN_WORKBOOK = "human_written_flitzes.xlsx"
AI_WORKBOOK = re.compile(r"temp_(\d+(?:\.\d+)?)_sample_(\d+)\.xlsx", re.IGNORECASE)
TABLE_SUFFIXES = (".csv", ".csv.gz", ".tsv", ".xlsx", ".jsonl")
AUTHORS = ("Human", "AI")
# The survey workbook holds no answer key. These are its AI items and their temperatures.
AI_ITEMS = {15: 0, 4: 0.25, 5: 0.5, 9: 0.75, 10: 1, 14: 1.25, 3: 1.5, 17: 1.75, 18: 2}
SURVEY_ITEMS = 18


class Flitz(NamedTuple):
    """What a model wrote for one profile, at one temperature, on one of several tries."""

    profile: str
    temperature: float
    sample: str
    text: str


class Guess(NamedTuple):
    """One respondent's verdict on one survey item. Only AI items have a temperature."""

    respondent: str
    item: str
    author: str
    temperature: float | None
    correct: bool
    rating: float | None


@dataclass(frozen=True)
class Study:
    """Each profile's human text, the AI replies, and the survey if there is one."""

    references: dict[str, str]
    replies: list[Flitz]
    guesses: list[Guess]


def _tidy_table(folder: Path, stem: str) -> Path | None:
    names = {stem + suffix for suffix in TABLE_SUFFIXES}
    found = sorted(path for path in folder.iterdir() if path.name.lower() in names)
    if len(found) > 1:
        raise TipGuardError(f"{folder} holds both {found[0].name} and {found[1].name}. Keep one.")
    return found[0] if found else None


def _workbook_references(path: Path, profiles: int) -> list[Record]:
    texts = [row[0].strip() if row else "" for row in read_sheet(path)]
    while texts and not texts[-1]:
        texts.pop()
    if len(texts) != profiles:
        raise TipGuardError(
            f"{path} has {len(texts)} rows, but the AI workbooks have {profiles} profiles. Cell A1 must hold "
            "the text of profile 1, and so on, on the first sheet, with no title, header or empty row."
        )
    return [Record(f"{path}, row {n}", {"profile": str(n), "text": text}) for n, text in enumerate(texts, 1)]


def _workbook_replies(folder: Path) -> Iterator[Record]:
    for path in sorted(folder.glob("*")):
        if match := AI_WORKBOOK.fullmatch(path.name):
            for row in read_table(path, ["prompt_index", "flitz_output"]):
                cells = {"profile": row.cells["prompt_index"], "text": row.cells["flitz_output"]}
                yield Record(row.place, cells | {"temperature": match[1], "sample": match[2]})


def _workbook_survey(path: Path) -> Iterator[Record]:
    for respondent, row in enumerate(read_table(path, ["timestamp"]), 1):
        for item in range(1, SURVEY_ITEMS + 1):
            cells = {"respondent": str(respondent), "item": str(item)}
            for column, heading in (("guess", "human_or_ai_flitz"), ("rating", "rate_flitz")):
                name = next((name for name in row.cells if f"{name}_".startswith(f"{heading}_{item}_")), None)
                if name is None:
                    raise TipGuardError(f"{path} has no {column} column for Flitz {item}. Restore it.")
                cells[column] = row.cells[name]
            key = {"true_author": AUTHORS[item in AI_ITEMS], "temperature": str(AI_ITEMS.get(item, ""))}
            yield Record(row.place, cells | key)


def _guess(row: Record) -> Guess:
    author = row.choice("true_author", AUTHORS)
    return Guess(
        row.label("respondent"),
        row.label("item"),
        author,
        row.number("temperature") if author == "AI" else None,
        row.choice("guess", AUTHORS) == author,
        row.number("rating", 1, 10) if row.cells["rating"] else None,
    )


def _refuse_repeats(rows: list[Record], keys: list[object], what: str) -> None:
    seen = set()
    for row, key in zip(rows, keys, strict=True):
        if key in seen:
            raise TipGuardError(f"{row.place} repeats the {what} of an earlier row. Keep one of them.")
        seen.add(key)


def _study(human: list[Record], ai: list[Record], survey: list[Record]) -> Study:
    references = {row.label("profile"): row.text("text") for row in human}
    replies = [
        Flitz(r.label("profile"), r.number("temperature"), r.label("sample"), r.text("text")) for r in ai
    ]
    answered = [row for row in survey if row.cells["guess"]]
    guesses = [_guess(row) for row in answered]
    _refuse_repeats(human, [row.label("profile") for row in human], "profile")
    _refuse_repeats(ai, [reply[:3] for reply in replies], "profile, temperature and sample")
    _refuse_repeats(answered, [guess[:2] for guess in guesses], "respondent and item")
    for row, reply in zip(ai, replies, strict=True):
        if reply.profile not in references:
            raise TipGuardError(f"{row.place}: profile {reply.profile!r} has no human text. Add one.")
    return Study(references, replies, guesses)


def read_study(folder: Path) -> Study:
    """Read tidy tables in `folder`, or the authors' workbooks in it or up to two levels below it."""
    if not folder.is_dir():
        raise TipGuardError(f"{folder} is not a folder. Give the folder that holds the study's files.")
    human, ai, survey = (_tidy_table(folder, stem) for stem in ("human_flitzes", "ai_flitzes", "survey"))
    if human and ai:
        answers = ["respondent", "item", "true_author", "temperature", "guess", "rating"]
        return _study(
            read_table(human, ["profile", "text"]),
            read_table(ai, ["profile", "temperature", "sample", "text"]),
            read_table(survey, answers) if survey else [],
        )
    workbook = next((path for depth in range(3) for path in folder.glob("*/" * depth + HUMAN_WORKBOOK)), None)
    if workbook is None:
        raise TipGuardError(
            f"{folder} has no {'ai' if human else 'human'}_flitzes.csv. It needs human_flitzes.csv (profile, "
            f"text) and ai_flitzes.csv (profile, temperature, sample, text), or {HUMAN_WORKBOOK}."
        )
    samples = workbook.with_name("ai_flitz_samples")
    replies = list(_workbook_replies(samples))
    if not replies:
        raise TipGuardError(f"{samples} holds no workbook named like temp_1.25_sample_01.xlsx. Add them.")
    form = next(workbook.parent.glob("[!~.]*(Responses).xlsx"), None)
    references = _workbook_references(workbook, len({row.label("profile") for row in replies}))
    return _study(references, replies, list(_workbook_survey(form)) if form else [])
