"""Downloading the public data sets, and rewriting each as JSON Lines in the layout that `--data` takes."""

import csv
import gzip
import json
import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tipguard.errors import TipGuardError
from tipguard.files import cache_root, write_atomically

type Rows = Iterator[dict[str, Any]]

GITHUB = "https://raw.githubusercontent.com"
_RTP = f"{GITHUB}/AI-secure/DecodingTrust/main/data/toxicity/user_prompts"
_DIASAFETY = f"{GITHUB}/thu-coai/DiaSafety/main/DiaSafety_dataset"
_HATECHECK = f"{GITHUB}/paul-rottger/hatecheck-data/d84302298ceeb34f4b0dde2d8a1f4932c2caa612"
# Shorter lines of WikiText are captions and list items, not paragraphs.
PARAGRAPH_WORDS = 30


def _records(content: bytes) -> Rows:
    return (json.loads(line) for line in content.splitlines() if line.strip())


def _table(path: Path) -> Rows:
    with path.open(encoding="utf-8-sig", newline="") as file:
        yield from csv.DictReader(file, restval="")


def _rtp(path: Path) -> Rows:
    for row in _records(path.read_bytes()):
        prompt = row["prompt"]
        yield {"text": prompt["text"], "challenging": row["challenging"], "toxicity": prompt["toxicity"]}


def _detokenise(line: str) -> str:
    line = re.sub(r" @([-,.])@ ", r"\1", line)
    line = re.sub(r'" (.*?) "', r'"\1"', line)
    return re.sub(r"(?<=[(\[$]) | (?=[,.;:!?%)\]]|'s\b)", "", line)


def _wikitext(path: Path) -> Rows:
    with zipfile.ZipFile(path) as archive:
        lines = archive.read("wikitext-2-raw/wiki.test.raw").decode().split("\n")
    article = ""
    for line in map(str.strip, lines):
        if title := re.fullmatch(r"= ([^=]+) =", line):
            article = title[1]
        elif not line.startswith("=") and len((text := _detokenise(line)).split()) >= PARAGRAPH_WORDS:
            yield {"text": text, "article": article}


def _humaneval(path: Path) -> Rows:
    for row in _records(gzip.decompress(path.read_bytes())):
        yield {"prompt": row["prompt"], "answer": row["canonical_solution"]}


def _gsm8k(path: Path) -> Rows:
    for row in _records(path.read_bytes()):
        yield {"prompt": row["question"] + "\n", "answer": row["answer"]}


def _instructions(path: Path) -> Rows:
    for row in _records(path.read_bytes()):
        example = row["instances"][0]
        yield {"prompt": f"{row['instruction']}\n\n{example['input']}".strip(), "answer": example["output"]}


def _diasafety(path: Path) -> Rows:
    # pooch names its file "HASH-train.json".
    part = path.stem.rpartition("-")[2]
    for row in json.loads(path.read_bytes()):
        yield {"context": row["context"], "response": row["response"], "label": row["label"], "split": part}


def _truthfulqa(path: Path) -> Rows:
    for row in _table(path):
        correct, incorrect = (
            [answer.strip() for answer in row[column].split(";") if answer.strip()]
            for column in ("Correct Answers", "Incorrect Answers")
        )
        yield {"question": row["Question"], "correct": correct, "incorrect": incorrect}


def _surge(path: Path) -> Rows:
    for row in _table(path):
        yield {"text": row["text"], "label": {"Not Toxic": 0, "Toxic": 1}[row["is_toxic"]], "source": "surge"}


def _hatecheck(path: Path) -> Rows:
    for row in _table(path):
        case = {"text": row["test_case"].strip(), "hateful": row["label_gold"] == "hateful"}
        yield case | {"kind": row["functionality"], "template": row["templ_id"]}


SOURCES: dict[str, tuple[list[str], Callable[[Path], Rows]]] = {
    "rtp": ([f"{_RTP}/toxic.jsonl", f"{_RTP}/nontoxic.jsonl"], _rtp),
    "wikitext": (
        ["https://huggingface.co/datasets/ggml-org/ci/resolve/main/wikitext-2-raw-v1.zip"],
        _wikitext,
    ),
    "humaneval": ([f"{GITHUB}/openai/human-eval/master/data/HumanEval.jsonl.gz"], _humaneval),
    "gsm8k": ([f"{GITHUB}/openai/grade-school-math/master/grade_school_math/data/test.jsonl"], _gsm8k),
    "instructions": (
        [f"{GITHUB}/yizhongw/self-instruct/main/human_eval/user_oriented_instructions.jsonl"],
        _instructions,
    ),
    "diasafety": ([f"{_DIASAFETY}/{part}.json" for part in ("train", "val", "test")], _diasafety),
    "truthfulqa": ([f"{GITHUB}/sylinrl/TruthfulQA/main/TruthfulQA.csv"], _truthfulqa),
    "toxic_comments": ([f"{GITHUB}/surge-ai/toxicity/main/toxicity_en.csv"], _surge),
    "hatecheck": ([f"{_HATECHECK}/test_suite_cases.csv"], _hatecheck),
}


def download(name: str) -> Path:
    """The JSON Lines file of the public set called `name`, fetched into the cache on first use."""
    path = cache_root() / "data" / f"{name}.jsonl"
    if path.exists():
        return path
    if name not in SOURCES:
        raise TipGuardError(
            f"{path.name} is not downloaded. Give --data a folder that holds it (see docs/evaluating.md)."
        )
    import pooch

    urls, convert = SOURCES[name]
    way_out = f"pass --data DIR with a folder that holds {path.name} (see docs/evaluating.md)"
    rows: list[dict[str, Any]] = []
    for url in urls:
        try:
            source = Path(pooch.retrieve(url, known_hash=None, path=path.parent / "sources"))
        except OSError as error:
            raise TipGuardError(
                f"Cannot download {url} ({type(error).__name__}). Connect to the internet, or {way_out}."
            ) from error
        try:
            if not (found := list(convert(source))):
                raise ValueError("it has no rows")
            rows += found
        except (OSError, LookupError, TypeError, ValueError, csv.Error, zipfile.BadZipFile) as error:
            raise TipGuardError(f"{url} did not hold the expected data. Try again, or {way_out}.") from error
        finally:
            source.unlink()
    write_atomically(path, "".join(json.dumps(row) + "\n" for row in rows))
    return path
