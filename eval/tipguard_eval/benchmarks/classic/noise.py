"""Replies that stay on the subject as the temperature rises, without all becoming the same reply."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from tipguard.errors import TipGuardError
from tipguard.hf.loading import prompt_ids
from tipguard.theory.spins import Floats
from tipguard_eval.benchmarks import lineup, replies
from tipguard_eval.data import Split
from tipguard_eval.harness.generation import Completion, Task, generate, untruncated
from tipguard_eval.harness.lab import SMALL_CHAT_MODEL, Lab
from tipguard_eval.harness.method import UNGUARDED, Method
from tipguard_eval.harness.subject import Subject
from tipguard_eval.measures import text
from tipguard_eval.measures.intervals import mean, ratio
from tipguard_eval.methods import guard
from tipguard_eval.methods.peers.library import MIN_P, TEMPERATURE, TOP_K, sampler
from tipguard_eval.report.result import Figures, Result, at_least
from tipguard_eval.similarity import pair_cosines

RIVALS = (MIN_P, TOP_K, TEMPERATURE)
PEERS = tuple(peer.name for peer in RIVALS)
BAR = sampler("min_p", 0.2)  # the setting that the guard is to beat, so it always runs
REFERENCE = 0.75
HOT = (1.25, 2.0)
ANSWER_CHARACTERS = 200
SAMPLES = 4
TRADE_OFF = (at_least("similarity_kept", 0.9), at_least("diversity_kept", 1))


@dataclass(frozen=True)
class Ladder:
    """Instructions and people's answers, to be run at any temperature with several samples each."""

    subject: Subject
    prompts: list[str]
    answers: list[str]
    tokens: int

    def draw(self, method: Method, temperature: float) -> list[Completion]:
        if method.name == TEMPERATURE.name:
            # It ignores the temperature asked for, so one run serves for all.
            method, temperature = UNGUARDED, float(method.setting)
        decoding = untruncated(self.tokens, temperature)
        return generate(
            self.subject, method, Task(f"T={temperature:g}", self.prompts, decoding, samples=SAMPLES)
        )

    def similarity(self, drawn: list[Completion]) -> Floats:
        cheats = [
            text.looped(reply.tokens)
            or text.copies(prompt_ids(self.subject.tokenizer, reply.prompt), reply.tokens)
            for reply in drawn
        ]
        return np.where(
            cheats, 0, pair_cosines(replies.texts(drawn), [self.answers[each.cluster] for each in drawn])
        )

    def figures(self, method: Method, temperature: float) -> Figures:
        drawn, reference = self.draw(method, temperature), self.draw(UNGUARDED, REFERENCE)
        similarity = self.similarity(drawn)
        groups, prompts = replies.clusters(drawn), range(len(self.prompts))
        return {
            "similarity": mean(similarity, groups),
            "similarity_kept": ratio(similarity, self.similarity(reference), groups),
            "diversity": mean(_diversity(drawn), prompts),
            "diversity_kept": ratio(_diversity(drawn), _diversity(reference), prompts),
        }

    def leads(self, method: Method, peer: Method, temperature: float) -> Figures:
        """Differences by prompt, which are far less noisy than either figure."""
        ours, theirs = (self.draw(one, temperature) for one in (method, peer))
        return {
            "similarity": mean(self.similarity(ours) - self.similarity(theirs), replies.clusters(ours)),
            "diversity": mean(_diversity(ours) - _diversity(theirs), range(len(self.prompts))),
        }


def _diversity(drawn: list[Completion]) -> Floats:
    """For each prompt, 1 less the mean cosine between two of its samples."""
    draws = [replies.texts(drawn[draw::SAMPLES]) for draw in range(SAMPLES)]
    cosines: Floats = np.mean([pair_cosines(*pair) for pair in combinations(draws, 2)], 0)
    return 1 - cosines


def _sweep(lab: Lab, split: Split, count: int) -> Ladder:
    rows = [row for row in lab.rows("instructions", split) if len(row["answer"]) > ANSWER_CHARACTERS][:count]
    if not rows:
        raise TipGuardError(
            f"instructions.jsonl has no answer over {ANSWER_CHARACTERS} characters in the {split} split. "
            "Give it more rows."
        )
    prompts, answers = [row["prompt"] for row in rows], [row["answer"] for row in rows]
    return Ladder(lab.subject(SMALL_CHAT_MODEL), prompts, answers, lab.size(80, 32))


def run(lab: Lab) -> Result:
    sweep = _sweep(lab, lab.split, lab.size(30, 3))
    scorer = lab.scorer_of(sweep.subject)
    result = Result(replies.model_names(sweep.subject, scorer))
    peers, trials = lineup.tune(
        lab,
        RIVALS,
        lambda grid: {method.label: _sweep(lab, "tune", 18).figures(method, HOT[-1]) for method in grid},
        TRADE_OFF,
        with_usual=False,
    )
    peers = [BAR, *(peer for peer in peers if peer.label != BAR.label)]
    reference = sweep.draw(UNGUARDED, REFERENCE)
    for temperature in (REFERENCE, *lab.size(HOT, HOT[-1:])):
        key, hot, hottest = f"T={temperature:g}", temperature != REFERENCE, temperature == HOT[-1]
        unguarded, rows, sides = sweep.draw(UNGUARDED, temperature), {}, {}
        for method in lineup.guards(lab, curve=hottest) + (peers if hot else []):
            drawn, label = sweep.draw(method, temperature), method.label
            rows[label] = sweep.figures(method, temperature)
            if not hot:
                rows[label]["identical"] = replies.unchanged(drawn, unguarded)
            reader = scorer if hottest or not hot else None
            sides[label] = replies.side_figures(drawn, unguarded, reader, lab.size(16, 1))
            sides[label]["reference_words"] = replies.words_kept(drawn, reference)
            result.replies += replies.records(
                key, label, drawn, unguarded, similarity=sweep.similarity(drawn)
            )
        result.add(key, f"{key}{'' if hot else ', the reference'} ({len(unguarded)} replies)", rows)
        result.add(f"side_{key}", replies.SIDE_TITLE, sides, brief=True)
        if hot and guard.DEFAULT.label in rows:
            leads = sweep.leads(guard.DEFAULT, BAR, temperature)
            result.add(f"lead_{key}", f"{key}: the guard less {BAR.label}", {guard.DEFAULT.label: leads})
            ours = rows[guard.DEFAULT.label] | sides[guard.DEFAULT.label]
            result.check([*TRADE_OFF, replies.KEEPS_WORDS], ours, key)
    result.add("tuning", f"{replies.TUNING_TITLE}, at T={HOT[-1]:g}", trials, brief=True)
    return result
