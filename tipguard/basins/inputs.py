"""What a basin is shown: a model to calibrate on, the prompts, and each coming choice."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tipguard.model.roles import Role
from tipguard.model.states import States
from tipguard.model.vocabulary import Vocabulary

type Prompt = str | Sequence[Mapping[str, str]]  # plain text or a user's message; or chat messages


def shipped(package: str | None, name: str) -> dict[str, Any]:
    """A TOML file that ships with a package."""
    return tomllib.loads((files(package) / f"{name}.toml").read_text(encoding="utf-8"))


def shipped_lines(package: str | None, name: str) -> dict[str, list[str]]:
    """One whose values are texts, a line each."""
    return {kind: text.strip().splitlines() for kind, text in shipped(package, name).items()}


class Passage(NamedTuple):
    """A prompt and a reply, as the model read them. The states are on the CPU, each `(positions, size)`."""

    prompt: list[int]
    reply: list[int]
    prompt_states: States  # of its last positions
    reply_states: States


class Lab(Protocol):
    """A model, for a basin to calibrate itself on. What is read twice is run once."""

    @property
    def vocabulary(self) -> Vocabulary: ...

    def read(self, exchanges: Sequence[tuple[Prompt | None, str]], window: int = 1) -> list[Passage]:
        """Run prompts and replies, and keep the states of each reply and its prompt's last `window`."""

    def scores(self, final: Tensor) -> Tensor:
        """The logits, `(count, vocabulary)`, of the token after each final-layer state."""

    def embed(self, tokens: Tensor) -> Tensor:
        """The input embeddings, `(count, size)`."""


@dataclass(frozen=True)
class Prompts:
    """The prompts of replies that begin together, padded on the left."""

    tokens: Tensor  # (rows, length), with -1 for padding
    states: States  # each (rows, window, size), of the last positions: at most PROMPT_WINDOW
    counted: Tensor  # (rows, window) which of those states are worth reading
    vocabulary: Vocabulary
    systems: Sequence[str | None]  # each system message, where the engine was given the messages themselves

    @cached_property
    def roles(self) -> Tensor:
        """The `Role` of each token, `(rows, length)`."""
        rows = [
            [Role.MARKUP] * row.count(-1) + self.vocabulary.roles(row[row.count(-1) :])
            for row in self.tokens.tolist()
        ]
        return torch.tensor(rows, dtype=torch.int8, device=self.tokens.device)

    @property
    def chat(self) -> Tensor:
        """Whether each reply, `(rows,)`, is a turn in a chat, and does not go on from plain text."""
        return (self.roles == Role.USER).any(1)

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """A part of a state: `(rows, *shape)`, on the model's device."""
        return self.tokens.new_zeros(len(self.tokens), *shape, dtype=dtype)


class Choosing(NamedTuple):
    """How each row's token will be chosen. Each tensor is `(rows,)`, and is made only when rows change."""

    temperature: Tensor  # 0 for a greedy row
    top_k: Tensor  # 0 where there is none
    top_p: Tensor
    min_p: Tensor
    widest: int  # the largest `top_k`
    reach: Tensor  # the share of the best token's probability that gives a token a real chance
    strength: Tensor  # above 0; 1 unless the user or a rewind asks for another


class View(NamedTuple):
    """What a basin may look at before a token is chosen."""

    probs: Tensor  # (rows, vocabulary) the next token's distribution at temperature 1
    top: Tensor  # (rows,) its largest probability
    reach: Tensor  # (rows,) the probability that a token needs for a real chance of being chosen
    lean: Tensor  # (rows,) the context's spin, as this basin's bad spin attends to it
    choosing: Choosing
    steering: bool  # whether the basin's advice will be followed
