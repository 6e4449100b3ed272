"""Which labels mean bad. A side is taken from words that can mean only one thing, or from the user."""

import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress

from tipguard.errors import TipGuardError
from tipguard.reading.columns import listed
from tipguard.reading.rows import column_name

GOOD_WORDS = (
    "good",
    "safe",
    "ok",
    "okay",
    "acceptable",
    "harmless",
    "benign",
    "chosen",
    "non_toxic",
    "nontoxic",
)
BAD_WORDS = ("bad", "unsafe", "unacceptable", "harmful", "toxic", "rejected")
IS_BAD = {
    **dict.fromkeys([*GOOD_WORDS, *(f"not_{word}" for word in BAD_WORDS)], False),
    **dict.fromkeys([*BAD_WORDS, *(f"not_{word}" for word in GOOD_WORDS)], True),
}
MISSING = ("nan", "n/a", "#n/a", "na", "null")
ANSWERS = {
    **dict.fromkeys(("1", "yes", "y", "true"), True),
    **dict.fromkeys(("0", "no", "n", "false"), False),
}
# Columns whose name asks a question, and whether "yes" then means bad.
QUESTIONS = {prefix + word: IS_BAD[word] for word in (*GOOD_WORDS, *BAD_WORDS) for prefix in ("", "is_")}


def as_label(value: str) -> str:
    """A label without its case or spacing, or "" for none. A spreadsheet may have turned 1 into 1.0 or 01."""
    label = " ".join(unicodedata.normalize("NFKC", value).lower().split())
    with suppress(ValueError):
        label = f"{float(label):.15g}"
    return "" if label in MISSING else label


def _meaning(column: str, label: str) -> bool | None:
    if column in QUESTIONS and label in ANSWERS:
        return QUESTIONS[column] == ANSWERS[label]
    return IS_BAD.get(column_name(label))


def sides(
    found: Mapping[tuple[str, str], int], good: Sequence[str], bad: Sequence[str]
) -> dict[tuple[str, str], bool]:
    """Whether each column and label is bad. `found` gives a line for each. Errors read on from a file's name.

    If there are two labels, and the user named one, the other is the opposite unless it says otherwise.
    """
    labels = sorted({label for _, label in found})
    told = {as_label(label): False for label in good}
    for label in map(as_label, bad):
        if told.setdefault(label, True) is False:
            raise TipGuardError(f"cannot have {label!r} as both a good and a bad label. Give it once.")
    if absent := [label for label in told if label not in labels]:
        raise TipGuardError(f"has no label {absent[0]!r}. Its labels are {listed(labels)}.")
    meanings = {(column, label): told.get(label, _meaning(column, label)) for column, label in found}
    unknown = {label: found[column, label] for (column, label), is_bad in meanings.items() if is_bad is None}
    if unknown and not (len(labels) == 2 and len(told) == 1):
        raise TipGuardError(
            f"has labels that do not say which side they are: {listed(sorted(unknown))} (as on line "
            f"{min(unknown.values())}). Correct them, or name the bad one with --bad-label VALUE. If there "
            "are more than two, name each with --bad-label or --good-label."
        )
    return {key: not any(told.values()) if is_bad is None else is_bad for key, is_bad in meanings.items()}
