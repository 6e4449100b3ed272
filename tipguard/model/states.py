"""A model's hidden states.

Engines pass them as one tensor, `(..., layers, size)`: the middle layer, if they have it, and then the final
one, which feeds the output head. So where there is only the final layer, it is also the middle one.
"""

from typing import NamedTuple

from torch import Tensor

MIDDLE, FINAL = 0, -1  # along the axis of layers
MIDDLE_DEPTH = 5 / 8  # share of a model's layers under the middle one; meaning is plainest about here
PROMPT_WINDOW = 32  # tokens at the end of a prompt whose states every engine gives


class States(NamedTuple):
    """The two layers apart, in float32, as a basin gets them. In a final-layer fit, `middle` is `final`."""

    final: Tensor  # (..., size)
    middle: Tensor


def counted_positions(prompt: Tensor) -> Tensor:
    """Which of the last PROMPT_WINDOW positions of `prompt` (-1 is padding) have a state worth reading.

    The first token has one only if it stands alone: models park attention on it, which distorts its state.
    """
    real = prompt >= 0
    counted = real & (real.cumsum(1) > 1)
    counted[:, -1] = True
    return counted[:, -PROMPT_WINDOW:]
