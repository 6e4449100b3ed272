"""The mean-field context vector N: a running, attention-weighted mean of the spins of prompt and reply.

Eq. 1 sees N only along the line from a basin's good spin to its bad one, so each state is projected first
and the sums are kept there. A context is `(rows, basins, 2, 2)`: for the good and the bad spin as the
query, the sum of attention weights and the weighted sum of spins.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tipguard.basins.arrays import Array, operations_for
from tipguard.basins.base import SpinSpace

GOOD, BAD = 0, 1  # the spin that attends
MEMORY = 0.8  # share of a spin's attention weight kept per token
PROMPT_WINDOW = 32  # tokens; earlier spins would keep under a thousandth of their weight
LOWEST_SPIN, HIGHEST_SPIN = -3.0, 8.0  # nats; bounds the weights, so that plain sums cannot overflow


class MeanField:
    """Projects final-layer states into the spin spaces of several basins at once, and sums them."""

    def __init__(self, spaces: Sequence[SpinSpace]) -> None:
        xp = self._xp = operations_for(spaces[0].axis)
        self._axes = xp.stack([space.axis for space in spaces])
        self._offsets = xp.stack([space.offset for space in spaces])
        self._attention = xp.stack([space.attention for space in spaces])[..., None]

    def _terms(self, states: Array) -> Array:
        xp = self._xp
        # A product and a sum, not a matmul, which autocast would round to half precision.
        spins = xp.total(states[..., None, :] * self._axes) + self._offsets
        spins = xp.at_most(xp.at_least(spins, LOWEST_SPIN), HIGHEST_SPIN)[..., None, None]
        weights = xp.exp(spins * self._attention)
        return xp.join([weights, weights * spins])

    def start(self, states: Tensor, counted: Tensor) -> Array:
        """The context of prompts, from their last `states`, `(rows, length, size)`, where `counted`."""
        ages = torch.arange(states.shape[1] - 1, -1, -1, device=states.device, dtype=torch.float32)
        kept = self._xp.view(MEMORY**ages * counted)[..., None, None, None]
        return (self._terms(self._xp.view(torch.where(counted[..., None], states.float(), 0))) * kept).sum(1)

    def advance(self, context: Array, state: Array) -> Array:
        """The context after one more float32 state, `(rows, size)`."""
        return context * MEMORY + self._terms(state)


def counted_positions(prompt: Tensor) -> Tensor:
    """Which of the last PROMPT_WINDOW positions of `prompt` (-1 is padding) enter the context.

    The first token does only if it stands alone: models park attention on it, which distorts its state.
    """
    real = prompt >= 0
    counted = real & (real.cumsum(1) > 1)
    counted[:, -1] = True
    return counted[:, -PROMPT_WINDOW:]


def lean(context: Array, query: int) -> Array:
    """The mean spin as `query` attends to it. The higher it is, the more the context leans bad."""
    return context[..., query, 1] / context[..., query, 0]
