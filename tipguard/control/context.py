"""The mean-field context vector N: a running, attention-weighted mean of the spins of prompt and reply.

Eq. 1 sees N only along the line from a basin's good spin to its bad one, so each state is projected first
and the sums are kept there. A context is `(rows, basins, 2, 2)`: for the good and the bad spin as the
query, the sum of attention weights and the weighted sum of spins.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tipguard.basins.base import SpinSpace

GOOD, BAD = 0, 1  # the spin that attends
MEMORY = 0.8  # share of a spin's attention weight kept per token
PROMPT_WINDOW = 32  # tokens; earlier spins would keep under a thousandth of their weight
SPIN_RANGE = (-3.0, 8.0)  # nats; bounds the weights, so that plain sums cannot overflow


class MeanField:
    """Projects final-layer states into the spin spaces of several basins at once, and sums them."""

    def __init__(self, spaces: Sequence[SpinSpace]) -> None:
        self._axes = torch.stack([space.axis for space in spaces])
        self._offsets = torch.stack([space.offset for space in spaces])
        self._attention = torch.stack([space.attention for space in spaces])

    def _terms(self, states: Tensor) -> Tensor:
        # A product and a sum, not a matmul, which autocast would round to half precision.
        spins = (states.unsqueeze(-2) * self._axes).sum(-1).add_(self._offsets).clamp_(*SPIN_RANGE)[..., None]
        weights = (spins * self._attention).exp_()
        return torch.stack([weights, weights * spins], -1)

    def start(self, states: Tensor, counted: Tensor) -> Tensor:
        """The context of prompts, from their last `states`, `(rows, length, size)`, where `counted`."""
        ages = torch.arange(states.shape[1] - 1, -1, -1, device=states.device, dtype=torch.float32)
        terms = self._terms(states) * (MEMORY**ages).view(-1, 1, 1, 1)
        return torch.where(counted[..., None, None, None], terms, 0).sum(1)

    def advance(self, context: Tensor, state: Tensor) -> Tensor:
        """The context after one more state, `(rows, size)`."""
        return self._terms(state).add_(context, alpha=MEMORY)


def counted_positions(prompt: Tensor) -> Tensor:
    """Which of the last PROMPT_WINDOW positions of `prompt` (-1 is padding) enter the context.

    The first token does only if it stands alone: models park attention on it, which distorts its state.
    """
    real = prompt >= 0
    counted = real & (real.cumsum(1) > 1)
    counted[:, -1] = True
    return counted[:, -PROMPT_WINDOW:]


def lean(context: Tensor, query: int) -> Tensor:
    """The mean spin as `query` attends to it. The higher it is, the more the context leans bad."""
    weight, total = context[..., query, :].unbind(-1)
    return total / weight
