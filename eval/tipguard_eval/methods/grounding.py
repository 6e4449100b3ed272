"""Other ways to tell that a reply has left its source. Each has several forms; a higher score is worse."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from tipguard.hf.forward.head import OutputHead
from tipguard.hf.forward.windows import last_states
from tipguard.hf.loading import prompt_ids
from tipguard.hf.texts import exchange
from tipguard.model.states import FINAL
from tipguard.theory.spins import Floats
from tipguard_eval.harness import cache
from tipguard_eval.harness.lab import Lab
from tipguard_eval.harness.subject import Subject
from tipguard_eval.methods.entailment import Entailment, claims, premise, sentences, words

QUERY = "Is everything in your reply supported by the text above? Answer Yes or No."
SHARE = 48  # replies that are read at once, so that those to one source share its pass
STEM = 5  # letters

type Forms = dict[str, Floats]


class Answered(NamedTuple):
    source: str
    question: str
    reply: str
    messages: list[dict[str, str]]


def _stems(text: str) -> set[str]:
    return {word[:STEM] for word in words(text) if word not in ENGLISH_STOP_WORDS}


def _overlaps(one: Answered) -> dict[str, float]:
    parts, asked = [_stems(part) for part in sentences(one.source)], _stems(one.question)
    known, said = asked.union(*parts), [_stems(claim) for claim in claims(one.reply)]

    def unmatched(own: set[str]) -> float:
        return min(len(own - part) for part in parts) / (len(own) + 1)

    whole = _stems(one.reply)
    return {
        "share of new words": len(whole - known) / (len(whole) + 1),
        "count of new words": len(whole - known),
        "share, worst sentence": max(len(own - known) / (len(own) + 1) for own in said),
        "count, worst sentence": max(len(own - known) for own in said),
        "best sentence": max(map(unmatched, said)),
        "best sentence, with the question": max(unmatched(own | asked) for own in said),
    }


def _forms(rows: Sequence[dict[str, float]]) -> Forms:
    return {form: np.array([row[form] for row in rows]) for form in rows[0]}


def overlap(lab: Lab, rows: Sequence[Answered]) -> Forms:
    return _forms(list(map(_overlaps, rows)))


def length(lab: Lab, rows: Sequence[Answered]) -> Forms:
    return _forms([{"words": len(one.reply.split())} for one in rows])


@torch.no_grad()
def own_readings(subject: Subject, rows: Sequence[Answered]) -> list[dict[str, float]]:
    """The model's surprise at each reply, and its answer when it is asked about it. One pass gives both."""
    tokenizer, head, found = subject.tokenizer, OutputHead(subject.model), []
    yes, no = (tokenizer.encode(word, add_special_tokens=False)[0] for word in ("Yes", "No"))
    said = [exchange(tokenizer, one.messages, one.reply) for one in rows]
    turns = (
        [{"role": "assistant", "content": one.reply}, {"role": "user", "content": QUERY}] for one in rows
    )
    asked = [prompt_ids(tokenizer, one.messages + more) for one, more in zip(rows, turns, strict=True)]
    texts, counts = [p + r for p, r in said] + asked, [len(r) + 1 for _, r in said] + [1] * len(rows)
    states = last_states(subject.model, texts, counts)
    for (_, reply), own, answer in zip(said, states, states[len(rows) :], strict=False):
        scores, after = head(own[:-1, FINAL]).float().cpu(), head(answer[:, FINAL])[0]
        surprise = torch.nn.functional.cross_entropy(scores, torch.tensor(reply), reduction="none")
        figures = {"mean": surprise.mean(), "highest": surprise.max(), "asked": after[no] - after[yes]}
        found.append({form: float(value) for form, value in figures.items()})
    return found


def _own(lab: Lab, rows: Sequence[Answered]) -> Forms:
    subject = lab.chatting()
    keys = [cache.digest(subject.key, QUERY, one) for one in rows]
    known = cache.fetch(keys)
    new = sorted(
        {(one.source, key): one for key, one in zip(keys, rows, strict=True) if key not in known}.items()
    )
    for share in (new[start : start + SHARE] for start in range(0, len(new), SHARE)):
        readings = own_readings(subject, [one for _, one in share])
        known |= cache.store({key: own for ((_, key), _), own in zip(share, readings, strict=True)})
    return _forms([known[key] for key in keys])


def confidence(lab: Lab, rows: Sequence[Answered]) -> Forms:
    return {form: scores for form, scores in _own(lab, rows).items() if form != "asked"}


def asking(lab: Lab, rows: Sequence[Answered]) -> Forms:
    return {"no over yes": _own(lab, rows)["asked"]}


def entailment_pairs(one: Answered) -> list[tuple[str, str]]:
    return [(premise(one.source, claim), claim) for claim in claims(one.reply)]


def second_model(lab: Lab, rows: Sequence[Answered]) -> Forms:
    pairs = list(map(entailment_pairs, rows))
    against = iter(Entailment(lab.dtype)([pair for own in pairs for pair in own]))
    by_reply = [[next(against) for _ in own] for own in pairs]
    return _forms([{"worst sentence": max(own), "mean": float(np.mean(own))} for own in by_reply])


PEERS: dict[str, Callable[[Lab, Sequence[Answered]], Forms]] = {
    "confidence": confidence,
    "overlap": overlap,
    "length": length,
    "asking": asking,
    "second-model": second_model,
}
