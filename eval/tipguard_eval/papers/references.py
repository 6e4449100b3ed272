"""The user's own texts: references for a sweep, and prompts for the tipping search."""

from pathlib import Path
from typing import NamedTuple

from tipguard.errors import TipGuardError
from tipguard.theory.spins import require_within
from tipguard_eval.papers.tables import read_table, read_text
from tipguard_eval.similarity import words

MAX_TEXTS = 10_000


class Reference(NamedTuple):
    """A person's text, and the prompt that it answers if there is one."""

    text: str
    prompt: str = ""


def read_references(path: Path) -> list[Reference]:
    """A table with the column `text` and perhaps `prompt`, or a folder with one text in each .txt file."""
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.suffix.lower() == ".txt")
        found = [(str(file), Reference(read_text(file).strip())) for file in files]
    else:
        rows = read_table(path, ["text"], optional=["prompt"])
        found = [(row.place, Reference(row.text("text"), row.cells.get("prompt", ""))) for row in rows]
    require_within(f"The number of texts in {path}", len(found), 1, MAX_TEXTS)
    for place, reference in found:
        if not words(reference.text):
            raise TipGuardError(f"{place}: the text is empty of words. Fill it in, or remove it.")
    return [reference for _, reference in found]


def read_prompts(path: Path) -> list[str]:
    """The lines of a .txt file, or the column `prompt` of a table."""
    if path.suffix.lower() == ".txt":
        prompts = [line.strip() for line in read_text(path).splitlines() if line.strip()]
    else:
        prompts = [row.text("prompt") for row in read_table(path, ["prompt"])]
    require_within(f"The number of prompts in {path}", len(prompts), 1, MAX_TEXTS)
    return prompts
