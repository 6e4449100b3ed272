"""The paper's arithmetic for one token of a batch: the context vector, gap cooling and annealing.

Eq. 1 sees the mean-field context vector N only along the line from a basin's good spin to its bad one, so
each state is projected first and the sums are kept there. A context is `(rows, basins, 2, 2)`: for the good
and the bad spin as the query, the sum of attention weights and the weighted sum of spins.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tipguard.basins.base import PENALTY, Advice, Annealing, Ban, Cooling, Mask, Tilt
from tipguard.basins.inputs import Choosing, Prompts, View
from tipguard.basins.spins import SpinSpace
from tipguard.control.policy import Rule
from tipguard.control.records import COLUMNS, MASKED, STEERED
from tipguard.control.rows import Rows
from tipguard.model.states import FINAL, MIDDLE, States

GOOD, BAD = 0, 1  # the spin that attends
MEMORY = 0.8  # share of a spin's attention weight kept per token
LOWEST_SPIN, HIGHEST_SPIN = -3.0, 8.0  # nats; bounds the weights, so that plain sums cannot overflow
FARTHEST_GAP = 100.0  # nats; stands in for the infinite gap of a masked token


class MeanField:
    """Projects final-layer states into the spin spaces of several basins at once, and sums them."""

    def __init__(self, spaces: Sequence[SpinSpace]) -> None:
        self._axes = torch.stack([space.axis for space in spaces])
        self._offsets = torch.stack([space.offset for space in spaces])
        self._attention = torch.stack([space.attention for space in spaces])

    def _terms(self, states: Tensor) -> Tensor:
        spins = torch.nn.functional.linear(states, self._axes, self._offsets)
        spins = spins.clamp_(LOWEST_SPIN, HIGHEST_SPIN).unsqueeze(-1)
        weights = (spins * self._attention).exp_()
        return torch.stack([weights, weights * spins], -1)

    def start(self, states: Tensor, counted: Tensor) -> Tensor:
        """The context of prompts, from their last `states`, `(rows, length, size)`, where `counted`."""
        ages = torch.arange(states.shape[1] - 1, -1, -1, device=states.device, dtype=torch.float32)
        kept = (MEMORY**ages * counted)[..., None, None, None]
        return (self._terms(torch.where(counted[..., None], states, 0)) * kept).sum(1)

    def advance(self, context: Tensor, state: Tensor) -> Tensor:
        """The context after one more state, `(rows, size)`."""
        return self._terms(state).add_(context, alpha=MEMORY)


def lean(context: Any, query: int) -> Any:
    """The mean spin as `query` attends to it, in a tensor or an array. The higher, the more it leans bad."""
    return context[..., query, 1] / context[..., query, 0]


def _gaps(scores: Tensor) -> Tensor:
    return (scores.amax(1, keepdim=True) - scores).nan_to_num_(FARTHEST_GAP, FARTHEST_GAP)


def cool(scores: Tensor, tilts: Sequence[Tilt], coolings: Sequence[Cooling], scale: Tensor) -> Tensor:
    """Gap cooling, in place: lower each bad token by the largest penalty asked for, times its row's scale."""
    for tilt in tilts:
        amounts = (scale[:, None] * tilt.amounts).T[..., None]
        for amount, penalty in zip(amounts, tilt.penalties, strict=True):
            scores.addcmul_(penalty, amount, value=-1)
    if coolings:
        tokens, penalty = (torch.cat(parts, 1) for parts in zip(*coolings, strict=True))
        scores.scatter_reduce_(1, tokens, scores.gather(1, tokens) - penalty * scale[:, None], "amin")
    return scores


def anneal(scores: Tensor, advice: Annealing, rows: Tensor, temperature: Tensor) -> None:
    """Temperature annealing of `rows`, in place: the tail is cooled, and the likely tokens stay as hot."""
    hot = scores[rows]
    penalty = _gaps(hot).sub_(advice.tail[rows, None]).clamp_(min=0).mul_(advice.slope)
    scores[rows] = hot.addcmul_(penalty, temperature[rows, None], value=-1)


def force(scores: Tensor, rows: Tensor, tokens: Tensor) -> None:
    """Leave each of `rows` one token, in place. It takes the best score, so a beam keeps its rank."""
    best = scores[rows].amax(1)
    scores[rows] = -math.inf
    scores[rows, tokens] = best


def _effect(advice: Advice, view: View) -> Tensor:
    """For each row: 0 if the advice could not change the choice, or else STEERED or MASKED."""
    match advice:
        case Cooling(tokens, penalty):
            return STEERED * ((view.probs.gather(1, tokens) * (penalty > 0)).amax(1) >= view.reach)
        case Ban(tokens):
            return _effect(Cooling(tokens.clamp(min=0), tokens >= 0), view)
        case Tilt(amounts):
            return STEERED * (amounts[:, 0] > 0)
        case Mask(tokens):
            return MASKED * _effect(Ban(tokens), view)
        case Annealing(tail):
            return STEERED * tail.isfinite()


class Seen(NamedTuple):
    rows: Rows
    views: dict[int, View]  # by the index of each basin that ran
    figures: list[Tensor]  # each basin's readings, in the order of `records`


class Controller:
    """Runs the basins of a policy on a batch. It holds no state: `Rows` go in and come out.

    Args:
        states: any of the model's, which tell their size and device.
    """

    def __init__(self, rules: Sequence[Rule], states: Tensor) -> None:
        self._basins, self._actions = [rule.basin for rule in rules], [rule.action for rule in rules]
        blank = SpinSpace.blank(states.shape[-1]).to(states.device)
        self._field = MeanField([basin.spins or blank for basin in self._basins])

    def start(self, prompts: Prompts) -> Rows:
        """Begin replies."""
        final = prompts.states.final
        plain = replace(prompts, states=States(final, final))
        started = tuple(basin.start(prompts if basin.final_fit else plain) for basin in self._basins)
        return Rows(self._field.start(final, prompts.counted), started)

    def advance(self, rows: Rows, running: Sequence[int], token: Tensor, states: Tensor) -> Rows:
        """Take in the chosen `token`, `(rows,)`, and its `states`, in the basins that are `running`."""
        layers, after = states.float().unbind(1), list(rows.states)
        for index in running:
            basin = self._basins[index]
            shown = States(layers[FINAL], layers[MIDDLE if basin.final_fit else FINAL])
            after[index] = basin.observe(basin.absorb(after[index], token), shown)
        return Rows(self._field.advance(rows.context, layers[FINAL]), tuple(after))

    def depths_after(self, rows: Rows, token: Tensor) -> Tensor:
        """Each basin's depth, `(rows, basins)`, after a last token, which the model never reads."""
        pairs = zip(self._basins, rows.states, strict=True)
        return torch.stack([basin.depth(basin.absorb(state, token)).float() for basin, state in pairs], 1)

    def read(self, rows: Rows, running: Sequence[int], probs: Tensor, choosing: Choosing) -> Seen:
        """Show the basins the coming choice."""
        top, leans = probs.amax(1), lean(rows.context, BAD).unbind(1)
        reach, zero = top * choosing.reach, torch.zeros_like(top)
        after, views, figures = list(rows.states), {}, []
        for index, basin in enumerate(self._basins):
            found: list[Tensor | None] = []
            if index in running:
                views[index] = View(
                    probs, top, reach, leans[index], choosing, self._actions[index] == "steer"
                )
                after[index], reading = basin.read(after[index], views[index])
                found = [basin.depth(after[index]), top, *reading[1:], *reading.evidence]
            figures += [zero if one is None else one for one in found] + [zero] * (COLUMNS - len(found))
        return Seen(Rows(rows.context, tuple(after)), views, figures)

    def steer(self, seen: Seen, alerts: NDArray[np.bool_], scores: Tensor) -> tuple[Tensor, NDArray[Any]]:
        """Follow the advice for `alerts`, `(rows, basins)`. Returns the scores, and the effect of each alert.

        Rows that are not acted on keep their scores bit for bit. If none is, the same tensor comes back.
        """
        given: list[tuple[int, Advice]] = []
        effects = torch.zeros(alerts.shape, dtype=torch.long, device=scores.device)
        for index, view in seen.views.items():
            if view.steering or alerts[:, index].any():
                for advice in self._basins[index].advise(seen.rows.states[index], view):
                    if view.steering or isinstance(advice, Ban):
                        given.append((index, advice))
                        if alerts[:, index].any():
                            effects[:, index] = effects[:, index].maximum(_effect(advice, view))
        acted = effects.cpu().numpy() * alerts
        if not (acted.any() or any(isinstance(one, Ban) and alerts[:, at].any() for at, one in given)):
            return scores, acted
        view = next(iter(seen.views.values()))
        # The probabilities are done with, and their memory is still in the processor's cache.
        steered, temperature = view.probs.copy_(scores), view.choosing.temperature
        # In a row that one basin steers, all of them cool: the runner-up may be bad in another way. The
        # engine divides by its temperature afterwards, which must not melt the penalty away.
        cooled = acted[:, [action == "steer" for action in self._actions]].any(1)
        scale = torch.as_tensor(cooled, device=scores.device) * temperature.clamp(min=1)
        tilts = [one for _, one in given if isinstance(one, Tilt) and (one.amounts[:, 0] * scale).any()]
        cool(steered, tilts, [one for _, one in given if isinstance(one, Cooling)], scale)
        for kind in (Annealing, Ban, Mask):
            for index, advice in ((index, one) for index, one in given if isinstance(one, kind)):
                wanted = alerts[:, index] if kind is Ban else acted[:, index] > 0
                if wanted.any():
                    _follow(
                        steered, advice, torch.as_tensor(wanted.nonzero()[0]).to(scores.device), temperature
                    )
        return steered, acted


def _follow(scores: Tensor, advice: Advice, rows: Tensor, temperature: Tensor) -> None:
    match advice:
        case Annealing():
            anneal(scores, advice, rows, temperature)
        case Mask(tokens, masks):
            own, hidden, masks = scores[rows], tokens[rows].clamp(min=0), masks[rows]
            # A mask that a grammar forbids stays forbidden.
            swapped, given = (tokens[rows] >= 0) & own.gather(1, masks).isfinite(), own.gather(1, hidden)
            own.scatter_reduce_(1, hidden, (given - PENALTY).where(swapped, math.inf), "amin")
            scores[rows] = own.scatter_reduce_(1, masks, given.where(swapped, -math.inf), "amax")
        case Ban(tokens):
            limits = torch.where(tokens[rows] >= 0, -math.inf, math.inf).float()
            scores[rows] = scores[rows].scatter_reduce_(1, tokens[rows].clamp(min=0), limits, "amin")
