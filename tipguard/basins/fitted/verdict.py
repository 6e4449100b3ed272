"""A fitted basin's verdict on a reply so far: log-odds that are linear in a few running sums.

The evidence is the reply's mean state, read along an axis that the prompt sets; its last state; and its
terms (common words; in format 1, any tokens and pairs of them), weighed as in TF-IDF.
Older tokens fade, so that one bad sentence still
shows in a long reply. Saved basins depend on this arithmetic, so a change to it needs a new file format.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tipguard.model.tensors import Tensors

PRIOR_TOKENS = 1.0  # average tokens that every reply begins with, so that its first token does not decide
LEAST_NORM = 1.0  # added to the squared norm of the terms, which is 0 while none is known
CAUTION_MEMORY = 0.75  # share of the caution that is kept per token
NO_TERM = 2**62  # the last of a table's terms, which keeps every search in range


def terms(previous: Tensor, token: Tensor) -> Tensor:
    """A number, `(2, ...)`, for each token, and for its pair with the one before; -1 is before the first."""
    return torch.stack([token, (previous + 2) * 2**30 + token])


def prompt_mean(states: Tensor, counted: Tensor) -> Tensor:
    """The mean, `(rows, size)`, of the `counted` ones among a prompt's last `states`."""
    return torch.where(counted[..., None], states.float(), 0).sum(1) / counted.sum(1, keepdim=True)


class Sums(NamedTuple):
    axis: Tensor  # (rows, size) along which this reply's states are read
    centre: Tensor  # an average state's place on that axis
    base: Tensor  # the log-odds that the prompt gives
    previous: Tensor  # the last token
    words: Tensor  # this and the next three are sums over the reply that fade
    norm: Tensor
    tokens: Tensor
    spins: Tensor
    last: Tensor  # the log-odds that the last state gives


@dataclass(frozen=True, eq=False)
class Verdict(Tensors):
    """Its tensors act on states as they are: centring and whitening are folded in."""

    memory: Tensor  # () share of each sum kept per token
    bias: Tensor  # ()
    margin: Tensor  # () log-odds taken from the firmer figure, which has a chance to err at every token
    caution: Tensor  # () and more at the start, where there is little to go on
    centre: Tensor  # (size,) the mean state of the examples' replies
    axis: Tensor  # (size,) for the reply's mean state
    last_axis: Tensor  # (size,)
    last_offset: Tensor  # ()
    prompt_axis: Tensor  # (size,)
    themes: Tensor  # (themes, size) the main ways in which the examples' prompts differ
    theme_offsets: Tensor  # (themes,)
    theme_axes: Tensor  # (themes, size) what each theme adds to `axis`
    terms: Tensor  # (terms,) sorted
    term_weight: Tensor  # (terms,)
    term_norm: Tensor  # (terms,) the square of the inverse document frequency

    def start(self, prompt: Tensor) -> Sums:
        """Begin replies, given each one's `prompt_mean`."""
        axis = self.axis + (prompt @ self.themes.T + self.theme_offsets) @ self.theme_axes
        base, centre = self.bias + prompt @ self.prompt_axis, axis @ self.centre
        zero = torch.zeros_like(base)
        return Sums(axis, centre, base, zero.long() - 1, zero, zero, zero, zero, zero)

    def absorb(self, sums: Sums, token: Tensor) -> Sums:
        seen = terms(sums.previous, token)
        place = torch.searchsorted(self.terms, seen)
        known = self.terms[place] == seen
        words = sums.words * self.memory + (self.term_weight[place] * known).sum(0)
        norm = sums.norm * self.memory + (self.term_norm[place] * known).sum(0)
        return Sums(*sums[:3], seen[0], words, norm, *sums[6:])

    def observe(self, sums: Sums, state: Tensor) -> Sums:
        spins = sums.spins * self.memory + (state * sums.axis).sum(1) - sums.centre
        last = state @ self.last_axis + self.last_offset
        return Sums(*sums[:6], sums.tokens * self.memory + 1, spins, last)

    def log_odds(self, sums: Sums) -> tuple[Tensor, Tensor]:
        """That the reply is bad if it ends here; and a firmer figure, which holds if it does not.

        A state sums up a finished reply, and in mid-sentence is mostly noise. So in the firmer figure the
        last state may excuse the reply, but not accuse it.
        """
        words = sums.words / (sums.norm + LEAST_NORM) ** 0.5
        running = sums.base + sums.spins / (sums.tokens + PRIOR_TOKENS) + words
        excuse = sums.last.clamp(max=0)
        return (
            running + sums.last,
            running + excuse - self.margin - self.caution * CAUTION_MEMORY**sums.tokens,
        )
