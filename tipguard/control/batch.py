"""What a step needs to know of its rows. It is worked out anew only when they change."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence

from tipguard.basins.inputs import Choosing, Prompts
from tipguard.control.policy import Rule
from tipguard.control.reply import Reply
from tipguard.errors import TipGuardError
from tipguard.model.states import FINAL, MIDDLE, PROMPT_WINDOW, States, counted_positions
from tipguard.model.vocabulary import Vocabulary

REACH = 6.0  # nats under the best token, after temperature, within which a token may well be chosen
RETRY_GAIN = 2.0  # times the guard's strength, just after a rewind


class Batch(NamedTuple):
    replies: list[Reply]
    choosing: Choosing
    running: list[int]  # the basins that some row can enter
    possible: NDArray[np.bool_]  # (rows, basins)
    acts: NDArray[np.bool_]  # (rows, basins) where the action is more than to watch
    expires: float  # steps until a row's strength changes


def batch_of(replies: Sequence[Reply], rules: Sequence[Rule], strength: float, device: torch.device) -> Batch:
    samplings = [reply.sampling for reply in replies]
    firm = [reply.held.firm_until - reply.steps if reply.held else 0 for reply in replies]
    table = [
        (one.effective_temperature, one.top_k, one.top_p, one.min_p, RETRY_GAIN if left > 0 else 1)
        for one, left in zip(samplings, firm, strict=True)
    ]
    temperature, top_k, top_p, min_p, gain = torch.tensor(table, dtype=torch.float32, device=device).unbind(1)
    # No wider above temperature 1: what that lifts from further down is noise.
    reach = (-REACH * temperature.clamp(max=1)).exp()
    widest = max(one.top_k for one in samplings)
    choosing = Choosing(temperature, top_k.long(), top_p, min_p, widest, reach, gain * strength)
    possible = np.array([[rule.basin.possible(one) for rule in rules] for one in samplings])
    acts = possible & [rule.action != "watch" for rule in rules]
    expires = min((left for left in firm if left > 0), default=math.inf)
    return Batch(list(replies), choosing, possible.any(0).nonzero()[0].tolist(), possible, acts, expires)


def prompts_of(replies: Sequence[Reply], vocabulary: Vocabulary, device: torch.device) -> Prompts:
    """The prompts of replies that are about to begin."""
    windows = []
    for reply in replies:
        if reply.window is None or len(reply.window) < min(len(reply.prompt), PROMPT_WINDOW):
            raise TipGuardError("The engine did not give the guard the states of the prompt's last tokens.")
        windows.append(reply.window)
    rows = [torch.tensor(reply.prompt, device=device) for reply in replies]
    tokens = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
    states = pad_sequence(windows, batch_first=True, padding_side="left").to(device, torch.float32)
    layers = States(states[:, :, FINAL], states[:, :, MIDDLE])
    return Prompts(tokens, layers, counted_positions(tokens), vocabulary, [one.system for one in replies])
