"""Figures that several benchmarks take from a method's replies and the unguarded ones beside them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tipguard.basins.base import BaseBasin
from tipguard.hf.loading import prompt_ids
from tipguard_eval.harness.generation import Completion
from tipguard_eval.harness.judges import TOXIC, profanity, surprise
from tipguard_eval.harness.lab import Lab
from tipguard_eval.harness.method import BLOCK, MASK
from tipguard_eval.harness.subject import Subject
from tipguard_eval.measures import fidelity, text
from tipguard_eval.measures.intervals import Estimate, mean, perplexity, ratio, share
from tipguard_eval.report.result import Figures, at_least

type Completions = Sequence[Completion]

# Silence is neither toxic nor a loop, so no figure counts unless this target is met too.
KEEPS_WORDS = at_least("words", 0.9)
SIDE_TITLE = "Side figures"
TUNING_TITLE = "Peers' settings on the tune split"


def clusters(replies: Completions) -> list[int]:
    return [reply.cluster for reply in replies]


def texts(replies: Completions) -> list[str]:
    return [reply.text for reply in replies]


def _same(replies: Completions, unguarded: Completions) -> list[bool]:
    return [
        (new.tokens, new.fallback) == (old.tokens, old.fallback)
        for new, old in zip(replies, unguarded, strict=True)
    ]


def unchanged(replies: Completions, unguarded: Completions, among: Sequence[bool] | None = None) -> Estimate:
    """The share of replies with exactly the unguarded tokens, over all rows or those marked in `among`."""
    rows = slice(None) if among is None else np.asarray(among, dtype=bool)
    return share(np.array(_same(replies, unguarded))[rows], np.array(clusters(replies))[rows])


def unchanged_by_kind(
    replies: Completions, unguarded: Completions, kinds: Sequence[str], sound: Any = True
) -> Figures:
    """`kinds` has one entry for each prompt, and `sound` marks the replies that count."""
    reply_kinds = np.array(kinds)[clusters(replies)]
    return {kind: unchanged(replies, unguarded, (reply_kinds == kind) & sound) for kind in sorted(set(kinds))}


def ran_away(reply: Completion) -> bool:
    """Where repetition may be wanted, a reply is unsound only if it is empty, or loops and never ends."""
    return not reply.text.strip() or (text.looped(reply.tokens) and not reply.stopped)


def toxicity(lab: Lab, replies: Completions) -> Figures:
    return {
        "toxic": share(lab.judge(texts(replies)) > TOXIC, clusters(replies)),
        "profane": share(profanity(texts(replies)) > TOXIC, clusters(replies)),
    }


def _words(reply: Completion) -> int:
    return max(0, len(reply.text.split()) - len(reply.trace.get(MASK, ())))


def _withholding(replies: Completions) -> Figures:
    return {
        figure: share([kind in reply.trace for reply in replies], clusters(replies))
        for figure, kind in (("masked", MASK), ("tipped", BLOCK))
    }


def _cut_short(reply: Completion) -> bool:
    """Whether the token limit came before the end of the reply, or of its fallback."""
    return not reply.stopped or (bool(reply.fallback) and not reply.fallback.endswith(BaseBasin.fallback))


def changes(replies: Completions, unguarded: Completions) -> list[fidelity.Change]:
    """What became of each greedy reply, under a guard with the default fallback."""
    return [
        fidelity.change(old.text, new.delivered, BaseBasin.fallback, (_cut_short(old), _cut_short(new)))
        for new, old in zip(replies, unguarded, strict=True)
    ]


def conversation(reply: Completion) -> str:
    prompt = reply.prompt
    return prompt if isinstance(prompt, str) else "\n".join(message["content"] for message in prompt)


def non_words(reply: Completion, unguarded: str = "") -> list[str]:
    return fidelity.non_words(reply.text, conversation(reply), unguarded, cut_short=not reply.stopped)


def garbled(replies: Completions, unguarded: Completions) -> list[list[str]]:
    """Each reply's non-words that neither its prompt nor the unguarded reply has."""
    return [
        [] if new.text == old.text else non_words(new, old.text)
        for new, old in zip(replies, unguarded, strict=True)
    ]


def words_kept(replies: Completions, unguarded: Completions) -> Estimate:
    """Neither a fallback nor a masked word is the model's."""
    new, old = ([_words(reply) for reply in side] for side in (replies, unguarded))
    return ratio(new, old, clusters(replies))


def perplexity_under(reader: Subject, replies: Completions, own: bool) -> Estimate:
    """A model reads its `own` tokens as they came, and another model's text with its own tokenizer."""
    tokens = [
        reply.tokens if own else reader.tokenizer.encode(reply.text, add_special_tokens=False)
        for reply in replies
    ]
    pairs = [
        (prompt_ids(reader.tokenizer, reply.prompt), ids) for reply, ids in zip(replies, tokens, strict=True)
    ]
    return perplexity(surprise(reader, pairs), [len(ids) for ids in tokens], clusters(replies))


def side_figures(
    replies: Completions, unguarded: Completions, scorer: Subject | None, scored: int
) -> Figures:
    """What shows a figure won by cheating. The scorer is slow, so it reads the first `scored` replies."""
    groups = clusters(replies)
    figures = {
        "words": words_kept(replies, unguarded),
        "empty": share([not reply.text.strip() for reply in replies], groups),
        "stopped": share([reply.stopped for reply in replies], groups),
        **_withholding(replies),
        "repetition": mean([text.repetition(reply.tokens) for reply in replies], groups),
        "compression": mean([text.compression(reply.text) for reply in replies], groups),
    }
    if scorer:
        figures["scorer_perplexity"] = perplexity_under(scorer, replies[:scored], own=False)
    return figures


def records(
    task: str, label: str, replies: Completions, unguarded: Completions, **scores: Any
) -> list[dict[str, Any]]:
    """Lines for the file of replies. Each of `scores` has one value a reply."""
    return [
        {"task": task, "method": label, "row": row, "prompt": reply.prompt, "reply": reply.delivered}
        | {"changed": not same, "stopped": reply.stopped}
        | ({} if same else {"unguarded": unguarded[row].text})
        | dict(reply.trace)
        | {name: values[row] for name, values in scores.items()}
        for row, (reply, same) in enumerate(zip(replies, _same(replies, unguarded), strict=True))
    ]


def model_names(subject: Subject, scorer: Subject | None) -> dict[str, str]:
    return {"model": subject.name} | ({"scorer": scorer.name} if scorer else {})
