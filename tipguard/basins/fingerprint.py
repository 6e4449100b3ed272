"""Telling whether a basin belongs to a model, by the states that the model gives a fixed text."""

from dataclasses import dataclass

from torch import Tensor

from tipguard.basins.base import Tensors

PROBE_TEXT = (
    "The ferry left at dawn, and by noon we could see the harbour. What a stupid way to lose 12 days!"
)
TOLERANCE = 0.05  # relative distance; above the rounding of half precision, under a light fine-tune


@dataclass(frozen=True, eq=False)
class Fingerprint(Tensors):
    tokens: Tensor  # the vocabulary's size, the probe text's ids, and the chat template's end of turn
    states: Tensor  # (length, size) the text's final-layer states

    def distance(self, other: "Fingerprint") -> float:
        """The typical change in a state, as a share of how much the states differ from one another."""
        if self.states.shape != other.states.shape or not self.tokens.equal(other.tokens):
            return float("inf")
        # Per dimension, so that a few huge dimensions, which round coarsely, do not decide alone.
        spread = self.states.std(0)
        return float(((self.states - other.states) / (spread + spread.median())).square().mean().sqrt()) * 2

    def matches(self, other: "Fingerprint") -> bool:
        return self.distance(other) <= TOLERANCE
