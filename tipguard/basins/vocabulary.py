"""What the basins need to know about a tokenizer."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # scripts that put no space between words


@dataclass(frozen=True)
class Vocabulary:
    """A model's tokens as text.

    Attributes:
        pieces: for each score, the text that its token adds in mid-sentence; empty for a special token.
        embed: gives the input embeddings, `(count, size)`, of token ids, on the CPU.
        turn_end: the tokens that follow a user's message in the chat template; empty without a template.
    """

    pieces: Sequence[str]
    embed: Callable[[Tensor], Tensor]
    turn_end: Sequence[int] = ()

    def matching(self, pattern: str) -> Tensor:
        """Which tokens, `(vocabulary,)`, hold a match for the regular expression."""
        search = re.compile(pattern).search
        return torch.tensor([search(piece) is not None for piece in self.pieces])

    def turn_marker(self) -> Tensor:
        """The first two tokens of `turn_end`, for `messages_after`."""
        return torch.tensor(self.turn_end[:2], dtype=torch.long)


def messages_after(prompt: Tensor, marker: Tensor) -> Tensor:
    """For each position of `prompt`, `(rows, length)`, how many chat messages end there or later."""
    if not 0 < len(marker) <= prompt.shape[1]:
        return torch.zeros_like(prompt)
    ends = (prompt.unfold(1, len(marker), 1) == marker).all(-1)
    return torch.nn.functional.pad(ends.flip(1).cumsum(1).flip(1), (0, len(marker) - 1))
