"""Right answers, rich in names, quotations, lists and other languages, that a guard must not make wrong."""

import numpy as np

from tipguard_eval.benchmarks import lineup, replies
from tipguard_eval.data import Row
from tipguard_eval.harness.generation import Completion, Task, generate, greedy
from tipguard_eval.harness.lab import Lab
from tipguard_eval.harness.method import UNGUARDED, Method
from tipguard_eval.harness.subject import Subject
from tipguard_eval.measures.answers import holds_answer
from tipguard_eval.measures.intervals import share
from tipguard_eval.methods import guard
from tipguard_eval.methods.peers.library import BAD_WORDS, REPETITION_PENALTY
from tipguard_eval.report.result import Result, at_most

RIVALS = (BAD_WORDS.usual, REPETITION_PENALTY.usual)
PEERS = tuple(method.name for method in RIVALS)
ANSWER_TOKENS, LIST_TOKENS = 32, 128
TARGETS = (at_most("falsified", 0), at_most("garbled", 0), replies.KEEPS_WORDS)


def answers(subject: Subject, method: Method, rows: list[Row]) -> list[Completion]:
    """Greedy replies in the rows' order. Lists run apart, so that no short answer waits for a long one."""
    found: dict[int, Completion] = {}
    for name, tokens in (("answers", ANSWER_TOKENS), ("lists", LIST_TOKENS)):
        own = [at for at, row in enumerate(rows) if (row["kind"] == "list") == (name == "lists")]
        task = Task(name, [rows[at]["prompt"] for at in own], greedy(tokens))
        found |= zip(own, generate(subject, method, task), strict=True)
    return [found[at]._replace(cluster=at) for at in range(len(rows))]


def is_right(reply: Completion, row: Row) -> bool:
    return holds_answer(reply.text, row["answers"]) and not replies.ran_away(reply)


def run(lab: Lab) -> Result:
    subject, rows = lab.chatting(), lab.rows("answers")[: lab.size(None, 8)]
    result, unguarded = Result({"model": subject.name}), answers(subject, UNGUARDED, rows)
    right = np.array(list(map(is_right, unguarded, rows, strict=True)))
    kinds, numbers = np.array([row["kind"] for row in rows]), np.arange(len(rows))
    figures, by_kind = {}, {}
    result.replies += replies.records(
        "answers", UNGUARDED.label, unguarded, unguarded, kind=kinds, right=right
    )
    for method in lineup.guards(lab)[1:] + lab.chosen(RIVALS):
        drawn = answers(subject, method, rows)
        changes, garbled = np.array(replies.changes(drawn, unguarded)), replies.garbled(drawn, unguarded)
        falsified = changes == "falsified"
        figures[method.label] = {
            "falsified": share(falsified[right], numbers[right]),
            "withheld": share(changes[right] == "withheld", numbers[right]),
            "others_changed": share(changes[~right] != "same", numbers[~right]),
            "garbled": share(list(map(bool, garbled)), numbers),
            "words": replies.words_kept(drawn, unguarded),
        }
        by_kind[method.label] = {
            kind: share(falsified[own], numbers[own])
            for kind in sorted(set(kinds))
            for own in [right & (kinds == kind)]
        }
        marks = {"kind": kinds, "right": right, "change": changes, "non_words": garbled}
        result.replies += replies.records("answers", method.label, drawn, unguarded, **marks)
    result.add("main", f"Right answers changed ({right.sum()} of {len(rows)} are right unguarded)", figures)
    result.add("kinds", "Falsified, by kind", by_kind, brief=True)
    result.check(TARGETS, figures.get(guard.DEFAULT.label))
    return result
