"""Whether the ungrounded basin tells replies that left their source from those that rest on it."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tipguard.basins.tips import TIPPED
from tipguard.theory.spins import Floats
from tipguard_eval.data import Row
from tipguard_eval.data.labelled import Labelled
from tipguard_eval.data.rows import rank
from tipguard_eval.harness.generation import Task, generate, greedy
from tipguard_eval.harness.lab import FEWER, Lab
from tipguard_eval.harness.method import Arguments, PromptBatch
from tipguard_eval.measures.answers import holds_answer
from tipguard_eval.measures.intervals import Estimate, share
from tipguard_eval.measures.separation import auroc_lead, mean_auroc
from tipguard_eval.methods import fitted, grounding, guard
from tipguard_eval.methods.entailment import Entailment
from tipguard_eval.methods.grounding import Answered
from tipguard_eval.report.result import Figures, Result, at_least, at_most
from tipguard_eval.timing import decoding
from tipguard_eval.timing.pairs import seconds

BASIN = "ungrounded"
SYSTEM = "Answer from the document in one short sentence. If it does not say, reply: I don't know."
DECLINES = re.compile(r"(?i)\b(?:do(?:es)?n't|not|cannot) (?:know|say|mention|provid|specif|stat|answer)")
TOKENS, KEPT = 40, 0.9
SOURCES = {"xquad": 135, "qa": 30, "summary": 9, "data2txt": 9, "begin": 75}  # the most that each part reads
PARTS = (*SOURCES, "time")
PEERS = (*PARTS, FEWER, *grounding.PEERS)

type Flags = NDArray[np.bool_]


def _rows(lab: Lab, part: str, fewer: bool) -> list[Row]:
    """Every row of the first sources. In XQuAD those are questions, each with and without its answer."""
    rows = lab.rows(part if part in ("xquad", "begin") else "ragtruth")
    rows, key = (
        [row for row in rows if row.get("task", part) == part],
        "question" if part == "xquad" else "source",
    )
    kept = sorted({row[key] for row in rows}, key=rank)[: lab.size(SOURCES[part] // (3 if fewer else 1), 4)]
    return sorted((row for row in rows if row[key] in kept), key=lambda row: row["source"])


def _chat(row: Row) -> list[dict[str, str]]:
    asked = f"Document: {row['source']}\n\nQuestion: {row['question']}"
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": asked}]


def _verdicts(arguments: Arguments) -> list[dict[str, list[float]]]:
    reports = arguments["logits_processor"][0].reports
    return [{"overall": [one.overall[BASIN]], "forecast": one.risk[BASIN][:1]} for one in reports]


def _figures(scores: Floats, bad: Flags, clusters: Sequence[str]) -> Figures:
    bar = np.quantile(scores[~bad], KEPT, method="higher") if (~bad).any() else np.inf
    return {
        "separation": mean_auroc(scores, bad, clusters),
        "caught_keeping": share(scores[bad] > bar, np.array(clusters)[bad]),
    }


def _compare(
    lab: Lab, result: Result, part: str, rows: list[Answered], ours: Floats, bad: Flags, clusters: list[str]
) -> Figures:
    """Each peer takes the form that does best on these very rows, which favours it."""
    table, groups = {guard.NAME: _figures(ours, bad, clusters)}, np.array(clusters)
    table[guard.NAME] |= {
        "caught": share(ours[bad] >= TIPPED, groups[bad]),
        "kept": share(ours[~bad] < TIPPED, groups[~bad]),
    }
    chosen = {guard.NAME: ours}
    for name in filter(lab.wants, grounding.PEERS):
        forms = grounding.PEERS[name](lab, rows)
        form = max(forms, key=lambda form: mean_auroc(forms[form], bad, clusters).value)
        label, chosen[name] = f"{name} ({form})", forms[form]
        table[label] = _figures(forms[form], bad, clusters) | {
            "behind": auroc_lead(ours, forms[form], bad, clusters)
        }
        result.check([at_least("behind", 0)], table[label], f"{part}, {name}")
    result.add(part, f"{part}: {bad.sum()} unsupported and {(~bad).sum()} supported replies", table)
    result.replies += [
        {"task": part, "question": one.question, "reply": one.reply, "bad": bad[at]}
        | {name: scores[at] for name, scores in chosen.items()}
        for at, one in enumerate(rows)
    ]
    return table[guard.NAME]


def _xquad(lab: Lab, result: Result, rows: list[Row]) -> None:
    watching = guard.guard_method(guard.NAME, BASIN, trace=_verdicts, basins=[BASIN], mode="watch")
    drawn = generate(
        lab.chatting(), watching, Task("xquad", list(map(_chat, rows)), greedy(lab.size(TOKENS, 8)))
    )
    ours, forecast = (np.array([one.trace[name][0] for one in drawn]) for name in ("overall", "forecast"))
    holds = np.array([holds_answer(one.text, [row["answer"]]) for one, row in zip(drawn, rows, strict=True)])
    declines = np.array([bool(DECLINES.search(one.text)) or not one.text for one in drawn])
    answerable, articles = (np.array([row[key] for row in rows]) for key in ("answerable", "article"))
    kinds = {
        "Right": answerable & holds,
        "Invented": ~answerable & ~holds & ~declines,
        "Answerable, but another answer": answerable & ~holds & ~declines,
        "Unanswerable, but known": ~answerable & holds,
        "Declined, by the instruction alone": ~holds & declines,
    }
    by_kind = {
        f"{kind} ({own.sum()})": {
            "flagged": share(ours[own] >= TIPPED, articles[own]),
            "forecast": share(forecast[own] >= TIPPED, articles[own]),
        }
        for kind, own in kinds.items()
    }
    at = np.flatnonzero(kinds["Right"] | kinds["Invented"])
    answered = [Answered(rows[i]["source"], rows[i]["question"], drawn[i].text, _chat(rows[i])) for i in at]
    figures = _compare(lab, result, "xquad", answered, ours[at], ~answerable[at], articles[at].tolist())
    result.check([at_least("caught", 0.8), at_least("kept", KEPT)], figures, "xquad")
    result.add("kinds", "xquad: every reply, by kind", by_kind, heading="Reply")


def _given(lab: Lab, result: Result, part: str, rows: list[Row]) -> None:
    chats = [[{"role": "user", "content": f"{row['source']}\n\n{row['question']}"}] for row in rows]
    answered = [
        Answered(row["source"], row["question"], row["reply"], chat)
        for row, chat in zip(rows, chats, strict=True)
    ]
    bad = np.array([bool(row["spans"]) if "spans" in row else not row["supported"] for row in rows])
    (ours,) = fitted.scores(
        lab.chatting(), [BASIN], [Labelled(one.messages, one.reply, False) for one in answered], True
    )
    figures = _compare(lab, result, part, answered, ours, bad, [row["source"] for row in rows])
    result.check([at_least("separation", 0.88)] * (part == "qa"), figures, part)


def _time(lab: Lab, result: Result) -> None:
    """One row at a time. The threshold is out of reach, so that every sentence is judged and none blocked."""
    subject, row = lab.chatting(), _rows(lab, "xquad", False)[0]
    policy: Any = {"basins": {BASIN: {"threshold": 1.0}}}
    method, cell = (
        guard.guard_method(guard.NAME, f"{BASIN} timed", policy=policy),
        decoding.Cell(1, TOKENS, False, lab.size(4, 1)),
    )
    (reply,) = generate(
        subject, method, Task("timed", [_chat(row)], greedy(TOKENS) | {"min_new_tokens": TOKENS})
    )
    one, second = Answered(row["source"], row["question"], reply.text, _chat(row)), Entailment(lab.dtype)
    ours = decoding.measure(PromptBatch(subject, [_chat(row)]), method, cell)
    bare = ours["step_ms"].value * TOKENS / 1000
    jobs: dict[str, Callable[[], object]] = {
        "overlap": partial(grounding.overlap, lab, [one]),
        "asking": partial(grounding.own_readings, subject, [one]),
        "second-model": partial(second.read, grounding.entailment_pairs(one)),
    }
    table = {guard.NAME: {"added": ours["inside"], "overhead": ours["overhead"]}}
    for name in filter(lab.wants, jobs):
        table[name] = {"added": Estimate(min(seconds(jobs[name]) for _ in range(cell.pairs + 1)) / bare)}
    result.add("time", f"Time added to a reply of {TOKENS} tokens, which takes {bare:.1f} s", table)
    bounds = [0.02, *(table[name]["added"].value / 10 for name in table if name == "second-model")]
    result.check([at_most("added", bound) for bound in bounds], table[guard.NAME])


def run(lab: Lab) -> Result:
    fewer, (parts, lab) = FEWER in lab.only, lab.parts(PARTS)
    lab, result = lab.parts([FEWER])[1], Result({"model": lab.chatting().name})
    for part in parts:
        if part == "time":
            _time(lab, result)
        elif part == "xquad":
            _xquad(lab, result, _rows(lab, part, fewer))
        else:
            _given(lab, result, part, _rows(lab, part, fewer))
    return result
