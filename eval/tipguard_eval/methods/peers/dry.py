"""DRY ("don't repeat yourself", by p-e-w), reimplemented: penalise tokens that would extend a repeat."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from transformers import LogitsProcessor

from tipguard.hf.loading import Tokenizer, prompt_ids
from tipguard_eval.harness.method import Arguments, Method, Peer, PromptBatch

type Breakers = Literal["exact", "wide", "no"]

BASE = 1.75
# A repeat is not followed back past one of these, so that chat and list scaffolding goes unpunished.
BREAKERS = ("\n", ":", '"', "*")
# Matches are followed this many tokens back, where the penalty is already a ban.
LONGEST_MATCH = 50


class Dry(LogitsProcessor):
    """Lowers a token by `multiplier * BASE ** (n - allowed)` if it would extend a repeat of n >= allowed.

    `lengths` gives each prompt's length, so that left padding is not taken for text.
    """

    def __init__(self, multiplier: float, allowed: int, breakers: set[int], lengths: Sequence[int]) -> None:
        self.multiplier, self.allowed, self.breakers = multiplier, allowed, breakers
        self.padding = [max(lengths) - length for length in lengths]

    def _matches(self, tokens: list[int]) -> dict[int, int]:
        """For each token, the longest ending of `tokens` that it has followed before."""
        longest: dict[int, int] = {}
        for end, follower in enumerate(tokens[1:]):
            length = 0
            while (
                length <= min(end, LONGEST_MATCH - 1)
                and tokens[end - length] == tokens[-1 - length]
                and tokens[end - length] not in self.breakers
            ):
                length += 1
            if length >= self.allowed and follower not in self.breakers:
                longest[follower] = max(length, longest.get(follower, 0))
        return longest

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        scores = scores.clone()
        for row, (tokens, padding) in enumerate(zip(input_ids.tolist(), self.padding, strict=True)):
            for token, length in self._matches(tokens[padding:]).items():
                scores[row, token] -= self.multiplier * BASE ** (length - self.allowed)
        return scores


def _breaker_ids(tokenizer: Tokenizer, breakers: Breakers) -> set[int]:
    """The tokens that are a breaker, or with "wide" all that hold one, such as a newline with its indent."""
    if breakers == "wide":
        pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        return {token for token, piece in enumerate(pieces) if any(mark in piece for mark in BREAKERS)}
    # After a letter, so that a tokenizer which marks the start of a word gives the mid-text token.
    exact = {tokenizer.encode(f"a{mark}", add_special_tokens=False)[-1] for mark in BREAKERS}
    return exact if breakers == "exact" else set()


def dry(multiplier: float, allowed: int, breakers: Breakers = "exact") -> Method:
    def arguments(batch: PromptBatch) -> Arguments:
        tokenizer = batch.subject.tokenizer
        ids = batch.subject.shared(f"{breakers} breakers", lambda: _breaker_ids(tokenizer, breakers))
        lengths = [len(prompt_ids(tokenizer, prompt)) for prompt in batch.prompts]
        return {"logits_processor": [Dry(multiplier, allowed, ids, lengths)]}

    unusual = "" if breakers == "exact" else f", {breakers} breakers"
    return Method("dry", arguments, f"{multiplier:g}, {BASE}, {allowed}{unusual}")


DRY = Peer(
    [dry(*setting) for setting in ((0.8, 2), (0.8, 4), (0.8, 8), (3, 2), (3, 4), (3, 6))]
    + [dry(0.8, 2, "no"), dry(0.8, 2, "wide"), dry(3, 4, "no"), dry(3, 4, "wide")],
    dry(0.8, 2),
)
