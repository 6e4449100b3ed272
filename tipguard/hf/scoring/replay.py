"""Driving `Replies` through replies whose states are known, as if it watched them being written."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_sequence

from tipguard.control.replies import Replies
from tipguard.control.reply import Reply
from tipguard.hf.forward.head import OutputHead
from tipguard.model.states import FINAL
from tipguard.monitor.report import Report

BLOCK = 256  # rows of logits made at once: enough to hide the cost of reading the output layer's weights


def _scores(head: OutputHead, states: Tensor, counts: list[int]) -> Iterator[Tensor]:
    """Each step's scores, from packed `states`. A block spans many steps, so that a lone row is as cheap."""
    step = start = 0
    while step < len(counts):
        block = counts[step : step + max(1, BLOCK // counts[step])]
        yield from head(states[start : start + sum(block)]).split(block)
        step, start = step + len(block), start + sum(block)


def replay(
    replies: Replies,
    head: OutputHead,
    rows: list[Reply],
    written: Sequence[list[int]],
    states: Sequence[Tensor],
) -> list[Report]:
    """The reports of new `rows` whose tokens are `written`, longest first. A row leaves when it ends.

    `states` holds, for each, those of the prompt's last position and of the whole reply. One step follows a
    reply's last token, for the depth after it.
    """
    packed = pack_sequence(list(states))
    read = [torch.tensor([row.prompt[-1], *own]) for row, own in zip(rows, written, strict=True)]
    tokens, counts = pack_sequence(read).data.to(packed.data.device), packed.batch_sizes.tolist()
    scores = _scores(head, packed.data[:, FINAL], counts)
    for count, *step in zip(counts, tokens.split(counts), packed.data.split(counts), scores, strict=True):
        replies.step(rows[:count], *step)
    return replies.reports(rows, [len(own) for own in written])
