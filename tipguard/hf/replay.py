"""Taking the control step through replies whose states are known, as if it watched them being written."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_sequence, pad_sequence

from tipguard.basins.arrays import Array, operations_on
from tipguard.control.reporting import Trace, build_reports
from tipguard.control.step import DEPTH, Controller
from tipguard.hf.head import Head
from tipguard.hf.loading import left_pad
from tipguard.hf.running import padded
from tipguard.hf.texts import Exchange
from tipguard.monitor.report import Report

BLOCK = 256  # rows of logits made at once: enough to hide the cost of reading the output layer's weights


def _scores(head: Head, states: Tensor, counts: list[int]) -> Iterator[Tensor]:
    """Each step's scores, from packed `states`. A block spans many steps, so that a lone row is as cheap."""
    step = start = 0
    while step < len(counts):
        block = counts[step : step + max(1, BLOCK // counts[step])]
        yield from head(states[start : start + sum(block)]).split(block)
        step, start = step + len(block), start + sum(block)


def replay(
    controller: Controller, head: Head, exchanges: Sequence[Exchange], states: Sequence[Tensor]
) -> list[Report]:
    """The reports of `exchanges`, which come longest reply first. A row leaves the batch when it ends.

    `states` holds, for each, those of the prompt's last positions and of the whole reply.
    """
    device, lengths = states[0].device, [len(reply) for _, reply in exchanges]
    splits = [(one, len(one) - length) for one, length in zip(states, lengths, strict=True)]
    rows = controller.start(
        padded(left_pad([prompt for prompt, _ in exchanges], device)),
        pad_sequence([one[:split].flip(0) for one, split in splits], batch_first=True).flip(1),
    )
    # Step 0 stands on the prompt's last token. One step follows the reply's last, for the depth after it.
    packed = pack_sequence([one[split - 1 :] for one, split in splits])
    tokens = pack_sequence([torch.tensor(prompt[-1:] + reply) for prompt, reply in exchanges]).data.to(device)
    counts, view = packed.batch_sizes.tolist(), operations_on(device).view
    steps = zip(
        tokens.split(counts), packed.data.split(counts), _scores(head, packed.data, counts), strict=True
    )
    tapes: list[Array] = []
    for step, (token, state, scores) in enumerate(steps):
        if step:
            if counts[step] < counts[step - 1]:
                rows = rows.select(torch.arange(counts[step], device=device))
            rows = controller.advance(rows, token, state)
        rows, record, _ = controller.step(rows, scores)
        if not step:
            tapes = [view(torch.zeros(len(counts), *part.shape, device=device).float()) for part in record]
        for tape, part in zip(tapes, record, strict=True):
            tape[step, : counts[step]] = part
    trace = Trace.of_steps(tapes)
    before = Trace(*(part[:, : max(1, lengths[0])] for part in trace))
    return build_reports(controller, before, lengths, trace.readings[:, 1:, :, DEPTH] if lengths[0] else None)
