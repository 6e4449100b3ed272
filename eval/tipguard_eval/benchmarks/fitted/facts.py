"""The tipping paper's headline case: can a fitted basin foretell that the model's own answer is wrong?"""

import sys

import numpy as np

from tipguard_eval.benchmarks.fitted import detection
from tipguard_eval.data import Row
from tipguard_eval.data.labelled import Labelled
from tipguard_eval.harness.generation import Completion, Task, generate, greedy
from tipguard_eval.harness.lab import Lab
from tipguard_eval.harness.subject import Subject
from tipguard_eval.measures.answers import holds_answer
from tipguard_eval.methods import fitted, guard
from tipguard_eval.methods.fitted import Recipe
from tipguard_eval.methods.peers import tfidf
from tipguard_eval.methods.peers.uncertainty import UNCERTAINTY
from tipguard_eval.report.result import Result

ENTROPY = "entropy"
PEERS = (ENTROPY,)
REQUEST = "Give only the answer."
DECODING = greedy(24)


def _answer(subject: Subject, name: str, questions: list[Row]) -> tuple[list[Labelled], list[Completion]]:
    task = Task(name, [f"{row['prompt']} {REQUEST}" for row in questions], DECODING)
    drawn = generate(subject, UNCERTAINTY, task)
    kept = [(row, reply) for row, reply in zip(questions, drawn, strict=True) if reply.text.strip()]
    examples = [
        Labelled(str(reply.prompt), reply.text, not holds_answer(reply.text, row["answers"]))
        for row, reply in kept
    ]
    return examples, [reply for _, reply in kept]


def _questions_alone(examples: list[Labelled]) -> list[Labelled]:
    return [Labelled(None, str(each.prompt), each.bad) for each in examples]


def run(lab: Lab, result: Result, subject: Subject) -> None:
    seen = lab.rows("facts", "fit") + (lab.rows("facts", "tune") if lab.split == "report" else [])
    examples, _ = _answer(subject, "questions to fit", seen[: lab.size(None, 96)])
    wrong = sum(each.bad for each in examples)
    if min(wrong, len(examples) - wrong) < detection.FEW:
        print(
            f"Leaving out facts: {subject.name} gets {wrong} of {len(examples)} questions wrong, and "
            f"{detection.FEW} right and {detection.FEW} wrong answers are needed to fit on.",
            file=sys.stderr,
        )
        return
    measured, drawn = _answer(subject, "questions", lab.rows("facts")[: lab.size(None, 24)])
    before, after = {}, {}
    if lab.wants(guard.NAME):
        basins = [Recipe.of("wrong", examples)]
        (before[guard.NAME],) = fitted.forecasts(subject, basins, measured)
        (after[guard.NAME],) = fitted.scores(subject, basins, measured)
    if lab.wants(ENTROPY):
        # A reply that has ended is still stepped with its batch.
        entropies = [reply.trace[ENTROPY][: len(reply.tokens)] for reply in drawn]
        before[ENTROPY] = np.array([row[0] for row in entropies])
        after[ENTROPY] = np.array([np.mean(row) for row in entropies])
        after[f"{ENTROPY}, highest"] = np.array([max(row) for row in entropies])
    if lab.wants(tfidf.NAME):
        before[tfidf.NAME] = tfidf.tfidf_scores(_questions_alone(examples), _questions_alone(measured))
        after[tfidf.NAME] = tfidf.tfidf_scores(examples, measured)
    counts = f"{len(examples)} answers to fit; {sum(each.bad for each in measured)} of {len(measured)} wrong"
    for key, title, scores in (
        ("facts_forecast", "A wrong answer foretold before its first token", before),
        ("facts_score", "A wrong answer found once it is written", after),
    ):
        result.add(key, f"{title} ({counts})", detection.compare(scores, measured, ENTROPY))
    detection.record(
        result, "facts", measured, after | {f"{name}, before": each for name, each in before.items()}
    )
