"""The guard's work for one token of a batch of replies."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tipguard.basins.base import EVIDENCE, Annealing, AnyBasin, Cooling, View
from tipguard.basins.sampling import Sampling
from tipguard.control.context import BAD, MeanField, counted_positions, lean
from tipguard.control.steering import REACH, anneal, cool, gap_is_narrow

DEPTH, TOP, RIVAL, STEERED = range(4)  # the columns of `Record.readings`; the evidence follows
FIRST_EVIDENCE = 4


class Rows(NamedTuple):
    """All that the guard remembers of a batch of replies. Its size does not depend on their length."""

    context: Tensor
    states: tuple[Any, ...]  # one for each basin

    def select(self, rows: Tensor) -> "Rows":
        """The given rows, in that order."""
        states = tuple(state._make(part[rows] for part in state) for state in self.states)
        return Rows(self.context[rows], states)


class Record(NamedTuple):
    """What one step saw. Risk and n* are worked out from it only when a report is wanted."""

    context: Tensor  # (rows, basins, 2, 2)
    readings: Tensor  # (rows, basins, FIRST_EVIDENCE + EVIDENCE)


class Controller:
    """Guards replies that share their sampling settings. It holds no state: `Rows` go in and come out.

    An engine calls `start` on the prompts, then `step` before each choice and `advance` after it.
    The basins must be on the device of the scores. A `strength` of 0 only watches.
    """

    def __init__(self, basins: Sequence[AnyBasin], sampling: Sampling, strength: float) -> None:
        self.names = [basin.name for basin in basins]
        self.basins = [basin for basin in basins if basin.possible(sampling)]
        self._sampling, self._strength = sampling, strength
        self._field = MeanField([basin.spins for basin in self.basins or basins])

    def start(self, prompt: Tensor, states: Tensor) -> Rows:
        """Begin replies.

        Args:
            prompt: `(rows, length)` token ids, with -1 for padding.
            states: the final-layer states of its last PROMPT_WINDOW positions or more, or of all it has.
        """
        counted = counted_positions(prompt)
        context = self._field.start(states[:, -counted.shape[1] :], counted)
        return Rows(context, tuple(basin.start(prompt) for basin in self.basins))

    def _absorb(self, rows: Rows, token: Tensor) -> tuple[Any, ...]:
        return tuple(
            basin.absorb(state, token) for basin, state in zip(self.basins, rows.states, strict=True)
        )

    def advance(self, rows: Rows, token: Tensor, state: Tensor) -> Rows:
        """Take in the chosen `token`, `(rows,)`, and its final-layer `state`, `(rows, size)`."""
        return Rows(self._field.advance(rows.context, state), self._absorb(rows, token))

    def depth_after(self, rows: Rows, token: Tensor) -> list[Tensor]:
        """Each basin's depth after a last token, which the model never reads."""
        states = self._absorb(rows, token)
        return [basin.depth(state) for basin, state in zip(self.basins, states, strict=True)]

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
            return rows, Record(rows.context[:, :0], scores.new_zeros(len(scores), 0, FIRST_EVIDENCE)), scores
        probs = scores.softmax(1, dtype=torch.float32)
        top = probs.amax(1)
        # No wider above temperature 1: what that lifts from further down is the noise basin's concern.
        reach = top * math.exp(-REACH * min(self._sampling.effective_temperature, 1))
        views = [
            View(probs, top, reach, spin, self._sampling, self._strength or 1.0, self._strength > 0)
            for spin in lean(rows.context, BAD).unbind(1)
        ]
        zero = torch.zeros_like(top)
        states, alerts, tilts, columns = [], [], [], []
        for basin, before, view in zip(self.basins, rows.states, views, strict=True):
            state, reading = basin.read(before, view)
            states.append(state)
            alerts.append(reading.alert)
            tilts += [] if reading.tilted is None else [reading.tilted.any()]
            columns += [basin.depth(state), top, reading.rival, zero, *reading.evidence]
            columns += [zero] * (EVIDENCE - len(reading.evidence))
        rows = Rows(rows.context, tuple(states))
        record = Record(rows.context, torch.stack(columns, 1).view(len(scores), len(self.basins), -1))
        if self._strength:
            alert = torch.stack(alerts) if live is None else torch.stack(alerts).logical_and_(live)
            acting, *tilting = torch.stack([alert.any(), *tilts]).tolist()  # the only wait for the device
            if acting:
                scores = self._steer(rows, views, alert, any(tilting), scores)
                record.readings[..., STEERED] = alert.T
        return rows, record, scores

    def _steer(self, rows: Rows, views: list[View], alert: Tensor, tilting: bool, scores: Tensor) -> Tensor:
        """Follow the basins' advice, and narrow `alert`, `(basins, rows)`, to where it changed the scores."""
        temperature = self._sampling.effective_temperature
        coolings: list[Cooling] = []
        annealings: list[tuple[Annealing, Tensor]] = []
        for basin, state, view, alerted in zip(self.basins, rows.states, views, alert, strict=True):
            advice = basin.advise(state, view)
            if isinstance(advice, Cooling):
                alerted &= gap_is_narrow(advice, view)
                coolings.append(advice)
            else:
                annealings.append((advice, alerted))
        # In a row that one basin steers, all of them cool: the runner-up may be bad in another way.
        if coolings:
            scores = cool(scores, coolings, alert.any(0), temperature, tilting)
        for annealing, alerted in annealings:
            scores = anneal(scores, annealing, alerted, temperature)
        return scores
