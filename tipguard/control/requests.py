"""Driving `Replies` for a serving engine, where one request's fault must not end the others."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor

from tipguard.basins import DEFAULT
from tipguard.basins.phrases import HIDDEN, Phrases, redact
from tipguard.control.policy import Policy
from tipguard.control.records import CONTEXT, TOP
from tipguard.control.replies import Replies
from tipguard.control.reply import Reply
from tipguard.errors import TipGuardError
from tipguard.files import cache_root
from tipguard.monitor.reply import Entry, FinishedReply
from tipguard.store.catalogue import ExampleFile
from tipguard.store.matching import Candidates


def candidates_for(
    policy: Policy, model: str, size: int, vocabulary: int, cache_dir: str | os.PathLike[str] | None
) -> Candidates:
    """The stored basins that may be the policy's. `model` is its name for `tipguard calibrate`."""
    names = [source.name for source in policy.sources if isinstance(source, type)]
    words = ["tipguard", "calibrate", model]
    if any(isinstance(source, ExampleFile) for source in policy.sources):
        words += ["--policy", str(policy.path or "THIS_POLICY_AS_A_TOML_FILE")]
    if names != list(DEFAULT) or "--policy" in words:
        words += [word for name in names for word in ("--basin", name)]
    root = cache_root() if cache_dir is None else Path(cache_dir).expanduser()
    words += [] if cache_dir is None else ["--out", str(root)]
    return Candidates(policy.sources, size, vocabulary, root, shlex.join(words))


def expect(replies: Replies, reply: Reply, position: int) -> None:
    """Say which token of the reply is chosen next. An engine may drop some, and choose them again."""
    if not 0 <= position <= reply.steps:
        raise TipGuardError("The engine chose a token without the guard.")
    replies.rewind(reply, position)


def _is_finite(reply: Reply, basins: int) -> bool:
    record = np.frombuffer(reply.last.record if reply.last else b"", np.float32)
    return bool(
        np.isfinite(
            record[: basins * CONTEXT].sum() + record[basins * CONTEXT :].reshape(basins, -1)[:, TOP].sum()
        )
    )


def step_apart(
    replies: Replies, rows: Sequence[Reply | None], tokens: Tensor, states: Tensor, scores: Tensor
) -> tuple[Tensor, dict[int, Exception]]:
    """`Replies.step`, for `rows` that are `None` where the engine will discard its choice.

    Returns:
        The scores, which may be changed in place; and by row, why a reply could not be guarded and must end.
    """
    faults: dict[int, Exception] = {}
    pending = [{row: reply for row, reply in enumerate(rows) if reply}]
    while pending and (part := pending.pop()):
        index, batch = list(part), list(part.values())
        try:
            if len(part) == len(rows):
                scores = replies.step(batch, tokens, states, scores)
            else:
                plain = scores[index]
                if (guarded := replies.step(batch, tokens[index], states[index], plain)) is not plain:
                    scores[index] = guarded
        except Exception as error:
            if len(part) == 1:
                faults[index[0]] = error
            else:  # halves, until the replies at fault stand alone
                pending += ({row: part[row] for row in half} for half in (index[::2], index[1::2]))
            continue
        for row in (row for row in index if not _is_finite(part[row], len(replies.rules))):
            faults[row] = TipGuardError(
                "The model's states or scores hold NaN. Check its weights and precision."
            )
    return scores, faults


def finish(
    replies: Replies, ended: Sequence[Reply], lengths: Sequence[int], model: str
) -> list[FinishedReply]:
    """Replies that are over, as a monitor takes them. An engine may have run a step past their `lengths`."""
    lengths = [min(length, reply.steps) for reply, length in zip(ended, lengths, strict=True)]
    return [
        FinishedReply(
            replace(report, events=[replace(event, row=0) for event in report.events]),
            reply.seconds,
            model,
            stopped_by=next((action.basin for action in report.actions if action.kind == "block"), None),
            rewinds=reply.rewinds,
            late=reply.ending is not None and reply.ending.late,
        )
        for reply, report in zip(ended, replies.reports(ended, lengths), strict=True)
    ]


def with_text(
    finished: FinishedReply, replies: Replies, reply: Reply, texts: Sequence[str], fallback: str = ""
) -> FinishedReply:
    """`finished` with its prompt, the `texts` of its tokens and what was withdrawn, less any secrets."""
    basins, vocabulary = {rule.name: rule.basin for rule in replies.rules}, replies.vocabulary
    hidden = partial(redact, basins.values(), systems=vocabulary.systems(reply.prompt, reply.system) or ())
    (prompt,), pieces = hidden([vocabulary.decode(reply.prompt, True)]), hidden([*texts, fallback])
    more: Entry = {}
    if turns := vocabulary.messages(reply.prompt):
        contents = hidden([content for _, content in turns])
        more["messages"] = [
            {"role": role, "content": text} for (role, _), text in zip(turns, contents, strict=True)
        ]
    for basin, reason, position, tokens in reply.held.withdrawn if reply.held else ():
        draft = hidden(vocabulary.texts(tokens))
        if isinstance(basins[basin], Phrases):  # it may be all of a secret but the end, which nothing matches
            draft[position:] = [HIDDEN * len(text) for text in draft[position:]]
        more.setdefault("draft", "".join(draft))
        own = {"basin": basin, "reason": reason, "position": position, "text": "".join(draft[position:])}
        more.setdefault("withdrawn", []).append(own)
    return replace(finished, prompt=prompt, text="".join(pieces), tokens=pieces[:-1], more_text=more)
