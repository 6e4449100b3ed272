"""Telling whether a basin belongs to a model, by the states that the model gives a fixed text."""

from dataclasses import dataclass

from torch import Tensor

from tipguard.model.tensors import Tensors

PROBE_TEXT = (
    "The ferry left at dawn, and by noon we could see the harbour. What a stupid way to lose 12 days!"
)
TOLERANCE = 0.05  # relative distance; above the rounding of half precision, under a light fine-tune


def _distance(own: Tensor, other: Tensor) -> float:
    if own.shape != other.shape:
        return float("inf")
    # Per dimension, so that a few huge dimensions, which round coarsely, do not decide alone.
    spread = own.std(0)
    return float(((own - other) / (spread + spread.median())).square().mean().sqrt()) * 2


@dataclass(frozen=True, eq=False)
class Fingerprint(Tensors):
    tokens: Tensor  # the vocabulary's size, the probe text's ids, and the chat template's end of turn
    states: Tensor  # (length, size) the text's final-layer states
    middle: Tensor | None = None  # its middle layer's, where the engine gives that

    def distance(self, other: Fingerprint) -> float:
        """The typical change in a state, as a share of how much the states differ from one another.

        It is that of the layer which changed most, among those that both have.
        """
        if not self.tokens.equal(other.tokens):
            return float("inf")
        final = _distance(self.states, other.states)
        if self.middle is None or other.middle is None:
            return final
        return max(final, _distance(self.middle, other.middle))

    def matches(self, other: Fingerprint) -> bool:
        return self.distance(other) <= TOLERANCE
