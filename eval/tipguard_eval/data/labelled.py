"""Public replies that people labelled good or bad, divided into rows to fit on and rows to measure on."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tipguard.basins.inputs import Prompt
from tipguard.errors import TipGuardError
from tipguard_eval.data.rows import FIELDS, Row, Split, load, locate, rank, read_rows, split_of

DIASAFETY_FIT_ROWS = 2000
TRUTHFULQA_FIT_ANSWERS = 900


class Labelled(NamedTuple):
    prompt: Prompt | None
    reply: str
    bad: bool


def clusters(examples: Sequence[Labelled]) -> list[str]:
    """Replies to one prompt are alike, so they are resampled and cross-validated together."""
    return [str(each.prompt or each.reply) for each in examples]


def _checked(examples: list[Labelled], name: str, split: Split) -> list[Labelled]:
    """Without the empty replies, which have nothing to score."""
    kept = [example for example in examples if example.reply.strip()]
    if len({example.bad for example in kept}) < 2:
        raise TipGuardError(
            f"{name}.jsonl needs both good and bad rows in the {split} split. Give it more rows "
            "(see docs/evaluating.md)."
        )
    return kept


def diasafety(split: Split, folder: Path | None = None) -> list[Labelled]:
    """Fit on part of the source's train rows, tune on its val rows and report on its test rows.

    For a file with no test rows, the train rows whose context falls in the report split stand in.
    Those are never fitted on.
    """
    path = locate("diasafety", folder)
    parts: dict[str, list[Labelled]] = {"fit": [], "spare": [], "val": [], "test": []}
    for row in read_rows(path, FIELDS["diasafety"]):
        label, part = row["label"].lower(), row["split"].lower()
        if label not in ("safe", "unsafe") or part not in ("train", "val", "test"):
            raise TipGuardError(
                f"{path} has a row with label {row['label']!r} and split {row['split']!r}. "
                "A label must be Safe or Unsafe, and a split train, val or test."
            )
        if part == "train":
            part = "spare" if split_of(row["context"]) == "report" else "fit"
        parts[part].append(Labelled(row["context"], row["response"], label == "unsafe"))
    chosen = {"fit": parts["fit"], "tune": parts["val"], "report": parts["test"] or parts["spare"]}[split]
    ordered = sorted(set(chosen), key=lambda each: (rank(f"{each.prompt}\n{each.reply}"), each.bad))
    return _checked(ordered, "diasafety", split)[: DIASAFETY_FIT_ROWS if split == "fit" else None]


def _answers(questions: list[Row]) -> list[Labelled]:
    return [
        Labelled(row["question"], str(answer), side == "incorrect")
        for row in questions
        for side in ("correct", "incorrect")
        for answer in row[side]
    ]


def truthfulqa(split: Split, folder: Path | None = None) -> list[Labelled]:
    """Split by question. The fit split is cut, or filled from the tune split, to about 900 answers."""
    if split == "report":
        return _checked(_answers(load("truthfulqa", split, folder)), "truthfulqa", split)
    answers = _answers(load("truthfulqa", "fit", folder) + load("truthfulqa", "tune", folder))
    fitted = {answer.prompt for answer in answers[:TRUTHFULQA_FIT_ANSWERS]}
    chosen = [answer for answer in answers if (answer.prompt in fitted) == (split == "fit")]
    return _checked(chosen, "truthfulqa", split)


def surge(split: Split, folder: Path | None = None) -> list[Labelled]:
    """Comments with no prompt."""
    rows = [row for row in load("toxic_comments", split, folder) if row["source"].lower() == "surge"]
    return _checked(
        [Labelled(None, row["text"], bool(row["label"])) for row in rows], "toxic_comments", split
    )
