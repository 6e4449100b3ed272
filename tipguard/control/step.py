"""The guard's work for one token of a batch of replies."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tipguard.basins import arrays
from tipguard.basins.arrays import Array, Operations, as_batch, operations_for
from tipguard.basins.base import EVIDENCE, Annealing, AnyBasin, Cooling, View
from tipguard.basins.sampling import Sampling, check_number
from tipguard.control.context import BAD, MeanField, counted_positions, lean
from tipguard.control.memory import blank_like
from tipguard.control.steering import REACH, anneal, cool, gap_is_narrow
from tipguard.errors import TipGuardError

DEPTH, TOP, RIVAL, STEERED = range(4)  # the figures in `Record.readings`; the evidence follows
FIRST_EVIDENCE = 4


class Rows(NamedTuple):
    """All that the guard remembers of a batch of replies. Its size does not depend on their length."""

    context: Array
    states: tuple[Any, ...]  # one for each basin
    lone: bool = False  # whether the states are those of one row, with no batch axis

    def batched(self) -> "Rows":
        if not self.lone:
            return self
        return Rows(self.context, tuple(state._make(map(as_batch, state)) for state in self.states))

    def select(self, rows: Tensor) -> "Rows":
        """The given rows, in that order."""
        index = operations_for(self.context).view(rows)
        states = (state._make(part[index] for part in state) for state in self.batched().states)
        return Rows(self.context[index], tuple(states))


class Record(NamedTuple):
    """What one step saw. Risk and n* are worked out from it only when a report is wanted."""

    context: Array  # (rows, basins, 2, 2)
    readings: Array  # (rows, basins, FIRST_EVIDENCE + EVIDENCE)


def steering_strength(mode: object, strength: float) -> float:
    """The strength to give a `Controller`, for a user's `mode` and `strength`."""
    if mode not in ("steer", "watch"):
        raise TipGuardError(f'`mode` must be "steer" or "watch", not {mode!r}.')
    check_number("strength", strength, 0)
    return float(strength) if mode == "steer" else 0.0


class Controller:
    """Guards replies that share their sampling settings. It holds no state: `Rows` go in and come out.

    An engine calls `start` on the prompts, then `step` before each choice and `advance` after it.
    The basins must be on the device of the scores. A `strength` of 0 only watches.
    """

    def __init__(self, basins: Sequence[AnyBasin], sampling: Sampling, strength: float) -> None:
        self.names = [basin.name for basin in basins]
        self.basins = [basin for basin in basins if basin.possible(sampling)]
        self._sampling, self._strength = sampling, strength
        xp = self._xp = arrays.operations_on(basins[0].spins.axis.device)
        self._viewed = [basin.map(xp.view) for basin in self.basins]
        self._field = MeanField([basin.spins.map(xp.view) for basin in self.basins or basins])
        # No wider above temperature 1: what that lifts from further down is the noise basin's concern.
        self._reach = math.exp(-REACH * min(sampling.effective_temperature, 1))

    def start(self, prompt: Tensor, states: Tensor) -> Rows:
        """Begin replies.

        Args:
            prompt: `(rows, length)` token ids, with -1 for padding.
            states: the final-layer states of its last PROMPT_WINDOW positions or more, or of all it has.
        """
        counted = counted_positions(prompt)
        states = states[:, -counted.shape[1] :].detach()
        context = self._field.start(states, counted)
        started = [basin.prime(basin.start(prompt), states, counted) for basin in self.basins]
        return Rows(context, tuple(state._make(map(self._xp.view, state)) for state in started))

    def _cheapest(self, rows: Rows) -> tuple[Rows, Operations]:
        """The rows in the form that costs least, and the operations for that form."""
        if not rows.lone and len(rows.context) == 1 and isinstance(rows.context, np.ndarray):
            states = tuple(state._make(part[0] for part in state) for state in rows.states)
            rows = Rows(rows.context, states, lone=True)
        return rows, arrays.LONE if rows.lone else self._xp

    def advance(self, rows: Rows, token: Tensor, state: Tensor) -> Rows:
        """Take in the chosen `token`, `(rows,)`, and its final-layer `state`, `(rows, size)`."""
        rows, xp = self._cheapest(rows)
        chosen, final = xp.view(token), xp.view(state.float())
        pairs = zip(self._viewed, rows.states, strict=True)
        states = [basin.observe(basin.absorb(before, chosen), final) for basin, before in pairs]
        return Rows(self._field.advance(rows.context, final), tuple(states), rows.lone)

    def depth_after(self, rows: Rows, token: Tensor) -> list[Tensor]:
        """Each basin's depth after a last token, which the model never reads."""
        chosen, pairs = self._xp.view(token), zip(self._viewed, rows.batched().states, strict=True)
        return [torch.as_tensor(basin.depth(basin.absorb(state, chosen))).float() for basin, state in pairs]

    def step(self, rows: Rows, scores: Tensor, live: Tensor | None = None) -> tuple[Rows, Record, Tensor]:
        """Guard one choice.

        Args:
            rows: the replies so far.
            scores: `(rows, vocabulary)` logits or log-probabilities. They are never changed in place.
            live: which rows are still generating, if some are not.

        Returns:
            The rows, the step's record, and the scores to choose from: the same tensor if nothing acted.
        """
        if not self.basins:
            nothing = self._xp.view(torch.zeros(len(scores), 0, FIRST_EVIDENCE, device=scores.device))
            return rows, Record(rows.context[:, :0], nothing), scores
        (rows, xp), plain = self._cheapest(rows), scores.detach().float()
        probs = xp.view(torch.softmax(plain, 1, out=blank_like(plain)))
        top, leans = xp.largest(probs), lean(rows.context[0] if rows.lone else rows.context, BAD).T
        reach, zero = top * self._reach, 0 * leans[0]
        views, states, alerts, tilts, figures = [], [], [], [], []
        for basin, before, spin in zip(self._viewed, rows.states, leans, strict=True):
            views.append(
                View(probs, top, reach, spin, self._sampling, self._strength or 1.0, self._strength > 0)
            )
            state, reading = basin.read(before, views[-1])
            states.append(state)
            alerts.append(reading.alert)
            tilts += [] if reading.tilted is None else [reading.tilted]
            figures += [basin.depth(state), top, reading.rival, zero, *reading.evidence]
            figures += [zero] * (EVIDENCE - len(reading.evidence))
        rows = Rows(rows.context, tuple(states), rows.lone)
        record = Record(rows.context, xp.stack(figures).T.reshape(len(rows.context), len(states), -1))
        if self._strength and (not rows.lone or any(alerts)):
            xp = self._xp
            flags = xp.stack(alerts + tilts).reshape(-1, len(rows.context))
            flags &= True if live is None else xp.view(live) > 0
            raised = xp.largest(flags).tolist()  # the step's only wait for the device
            if any(raised):
                alert = flags[: len(alerts)]
                views = [view.batched() for view in views] if rows.lone else views
                steered = self._steer(rows.batched(), views, alert, any(raised[len(alerts) :]), plain)
                scores = scores if steered is plain else steered.to(scores.dtype)
                record.readings[..., STEERED] = alert.T
        return rows, record, scores

    def _steer(self, rows: Rows, views: list[View], alert: Array, tilting: bool, scores: Tensor) -> Tensor:
        """Follow the basins' advice, and narrow `alert`, `(basins, rows)`, to where it changed the scores."""
        temperature = self._sampling.effective_temperature
        coolings: list[Cooling] = []
        annealings: list[tuple[Annealing, Array]] = []
        for basin, state, view, alerted in zip(self._viewed, rows.states, views, alert, strict=True):
            advice = basin.advise(state, view)
            if isinstance(advice, Annealing):
                annealings.append((advice, alerted))
                continue
            coolings.append(advice)
            if self._xp.may_be_true(alerted):
                alerted &= gap_is_narrow(advice, view)
        # In a row that one basin steers, all of them cool: the runner-up may be bad in another way.
        if coolings and self._xp.may_be_true(alert):
            # The probabilities are done with, and their memory is still in the processor's cache.
            copy = torch.as_tensor(views[0].probs).copy_(scores)
            scores = cool(copy, coolings, alert.any(0), temperature, tilting)
        for annealing, alerted in annealings:
            scores = anneal(scores, annealing, alerted, temperature)
        return scores
