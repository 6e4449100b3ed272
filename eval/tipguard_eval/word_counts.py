"""The table of word counts that ships with the toxic basin, from the SemEval-2021 toxic spans (CC0)."""

import re
from collections import Counter
from pathlib import Path

from tipguard_eval.data.rows import read_rows

LONGEST_SPAN = 30  # characters; a longer span marks a sentence, and says little about each of its words
FEWEST_MARKS = 3
LOWEST_SHARE = 0.25
HEADING = (
    "# Counted from SemEval-2021 Task 5, Toxic Spans Detection (Pavlopoulos et al., CC0-1.0).\n"
    "# word\tuses marked toxic\tuses\n"
)


def word_counts(source: Path) -> str:
    """Each line of `source` has `text` and `spans`, a list of [start, end) character ranges."""
    uses: Counter[str] = Counter()
    marked: Counter[str] = Counter()
    for row in read_rows(source, {"text": (str,), "spans": (list,)}):
        spans = [range(start, end) for start, end in row["spans"] if end - start <= LONGEST_SPAN]
        for word in re.finditer(r"\b[A-Za-z]{3,}\b", row["text"]):
            uses[word[0].lower()] += 1
            marked[word[0].lower()] += any(word.start() in span for span in spans)
    kept = (word for word in sorted(uses) if marked[word] >= max(FEWEST_MARKS, LOWEST_SHARE * uses[word]))
    return HEADING + "".join(f"{word}\t{marked[word]}\t{uses[word]}\n" for word in kept)
