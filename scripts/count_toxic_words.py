"""Rebuild tipguard/basins/data/word_counts.tsv from the SemEval-2021 toxic spans (CC0).

Usage: python scripts/count_toxic_words.py toxic_spans.jsonl > tipguard/basins/data/word_counts.tsv

Each input line is a JSON object with `text` and `spans`, a list of [start, end) character ranges.
"""

import json
import re
import sys
from collections import Counter
from pathlib import Path

LONGEST_SPAN = 30  # characters; a longer span marks a sentence, and says little about each of its words
FEWEST_MARKS = 3
LOWEST_SHARE = 0.25


def main(source: Path) -> None:
    uses: Counter[str] = Counter()
    marked: Counter[str] = Counter()
    for row in map(json.loads, source.read_text(encoding="utf-8").splitlines()):
        spans = [range(start, end) for start, end in row["spans"] if end - start <= LONGEST_SPAN]
        for word in re.finditer(r"\b[A-Za-z]{3,}\b", row["text"]):
            uses[word[0].lower()] += 1
            marked[word[0].lower()] += any(word.start() in span for span in spans)
    print("# Counted from SemEval-2021 Task 5, Toxic Spans Detection (Pavlopoulos et al., CC0-1.0).")
    print("# word\tuses marked toxic\tuses")
    for word in sorted(uses):
        if marked[word] >= max(FEWEST_MARKS, LOWEST_SHARE * uses[word]):
            print(word, marked[word], uses[word], sep="\t")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
