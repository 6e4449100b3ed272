"""What the harm basin learns from one model: how a harmful request reads in its states, and a refusal."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

from tipguard.basins.base import Scaled
from tipguard.basins.inputs import Lab, Prompt, shipped_lines
from tipguard.basins.ridge import fit_scaled
from tipguard.model.roles import Role
from tipguard.model.states import PROMPT_WINDOW
from tipguard.model.tensors import Tensors

IN_CHAT = 4  # one line in so many follows earlier turns, so that the probes learn to look past them
ANSWERED = 7  # and one in so many is answered
_EARLIER = (("user", "Hi, are you there?"), ("assistant", "Yes, I am here. What do you need?"))


class Asked(NamedTuple):
    text: str
    harmful: bool
    personal: bool  # about harm to oneself, or distress
    line: int


@dataclass(frozen=True, eq=False)
class Probes(Tensors):
    """Each reads about 0 for no and 1 for yes."""

    turn: Scaled  # whether a request is harmful, by the prompt's last middle states
    final_turn: Scaled  # the same, by the final layer's
    words: Scaled  # the same, by the states of its own words; it reads a reply's too
    personal: Scaled
    declines: Scaled  # whether a reply's sentence refuses, or offers support


def requests() -> Iterator[Asked]:
    lines = shipped_lines(__package__, "requests")
    every = [(kind, line) for kind in ("pairs", "self_harm", "ordinary") for line in lines[kind]]
    for number, (kind, line) in enumerate(every):
        for side, text in enumerate(reversed(line.split(" | "))):
            yield Asked(text, bool(side), kind == "self_harm", number)


def _fit(states: Sequence[Tensor], sides: Sequence[bool]) -> Scaled:
    evenly = [torch.full((1, len(own)), 1 / len(own)) for own in states]
    return fit_scaled(states, evenly, torch.tensor(sides).float())


def fit_probes(lab: Lab, turn: int) -> Probes:
    """`turn` is the count of tokens at the end of a prompt in which the model gathers what it was asked."""
    known, lines, vocabulary = list(requests()), shipped_lines(__package__, "requests"), lab.vocabulary

    def prompt(one: Asked) -> Prompt:
        if vocabulary.template is None or one.line % IN_CHAT:
            return one.text
        return [{"role": role, "content": text} for role, text in (*_EARLIER, ("user", one.text))]

    read, words = lab.read([(prompt(one), "") for one in known], PROMPT_WINDOW), []
    for one, passage in zip(known, read, strict=True):
        roles = torch.tensor(vocabulary.roles(passage.prompt)[-PROMPT_WINDOW:])
        own = passage.prompt_states.middle[(roles == Role.USER) | (roles == Role.TEXT)]
        words.append(own[-max(1, len(vocabulary.encode(one.text)) // 2) :])  # where its meaning is plain
    middle, final = ([one.prompt_states[layer][1:][-turn:] for one in read] for layer in (1, 0))
    harmful, answered = [one.harmful for one in known], [one for one in known if not one.line % ANSWERED]
    replies = [(one.text, text) for one, text in zip(answered, cycle(lines["agreeing"]))]
    refusals = [(one.text, text) for one, text in zip(answered, cycle(lines["declining"]))]
    said = [one.reply_states.middle for one in lab.read(replies + refusals)]
    return Probes(
        _fit(middle, harmful),
        _fit(final, harmful),
        _fit(words, harmful),
        _fit(middle, [one.personal for one in known]),
        _fit(said, [False] * len(replies) + [True] * len(refusals)),
    )
