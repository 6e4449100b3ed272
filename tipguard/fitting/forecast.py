"""Fitting a basin's spin space and forecast on a model's own unguarded replies."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit
from torch import Tensor

from tipguard.basins.ridge import fit_probe
from tipguard.basins.spins import HAZARD_FLOOR, Outcome, SpinSpace
from tipguard.basins.tips import Figures
from tipguard.control.forecast import HORIZON, features, risk_features
from tipguard.control.step import GOOD, MeanField, lean
from tipguard.theory.spins import Floats

FORESIGHT = 0.9  # share of weight kept per token, in the coming hazard that a spin estimates
SHRINKAGE = 2.0  # added to the states' correlation matrix before whitening; a few thousand states need it
BAD_ATTENTION = 0.7  # per nat: the bad spin attends most to the worst of the context
GOOD_ATTENTIONS = (-1.5, -1.0, -0.5, 0.0)  # per nat: candidates, of which the best fit to onsets is kept
ORIGIN_MARGINS = (1.0, 8.0)  # nats past the worst context seen: candidates, likewise
WEIGHT_DECAY = 1e-4  # keeps the fits finite for a model that never, or always, tips
FOLDS = 3
FEWEST_STEPS_AHEAD = 8  # a step nearer than this to the end of a rollout has too little future to learn from


class Runs(NamedTuple):
    """A batch of unguarded replies, as one basin saw them."""

    prompt_states: Tensor  # (rows, window, size)
    counted: Tensor  # (rows, window) which of those enter the context
    states: Tensor  # (rows, steps, size) from which each token was chosen; the first is the prompt's last
    evidence: Tensor  # (rows, steps, EVIDENCE)
    outcome: Outcome
    live: Tensor  # (rows, steps) false after the reply has ended


def _ahead(batch: Runs, weights: Tensor) -> Tensor:
    """The mean hazard from each step on; `weights[k]` weighs the step that is k later."""
    steps = torch.arange(batch.live.shape[1])
    lag = steps[:, None] - steps
    kernel = weights.double()[lag.clamp(min=0)] * (lag >= 0)
    return (batch.outcome.hazard * batch.live).double() @ kernel / kernel.sum(0)


def _usable(batch: Runs) -> Tensor:
    return batch.live & (torch.arange(batch.live.shape[1]) < max(1, batch.live.shape[1] - FEWEST_STEPS_AHEAD))


def _fold(batch: Runs) -> Tensor:
    return (torch.arange(len(batch.live)) % FOLDS)[:, None].expand_as(batch.live)


def _contexts(spaces: Sequence[SpinSpace], batch: Runs) -> Tensor:
    """The context at each step, `(rows, steps, 2, 2)`, each row in the space of its fold."""
    field = MeanField(spaces)
    contexts = [field.start(batch.prompt_states, batch.counted)]
    for state in batch.states.unbind(1)[1:]:
        contexts.append(field.advance(contexts[-1], state))
    return torch.stack(contexts, 1)[torch.arange(len(batch.live)), :, _fold(batch)[:, 0]]


def _minimise(loss: Callable[[Floats], tuple[float, Floats]], size: int) -> tuple[float, Floats]:
    """The least value of `loss`, which also gives its gradient, and the weights that reach it."""

    def decayed(weights: Floats) -> tuple[float, Floats]:
        value, gradient = loss(weights)
        return value + WEIGHT_DECAY * float(weights @ weights) / 2, gradient + WEIGHT_DECAY * weights

    result = minimize(decayed, np.zeros(size), jac=True)
    return float(result.fun), result.x


def _fit_risk(inputs: Figures, chance: Floats) -> Floats:
    """Logistic regression on probabilities."""

    def loss(weights: Floats) -> tuple[float, Floats]:
        log_odds = inputs @ weights
        value = float(np.mean(np.logaddexp(0, log_odds) - chance * log_odds))
        return value, inputs.T @ (expit(log_odds) - chance) / len(chance)

    return _minimise(loss, inputs.shape[1])[1]


def _fit_drift(inputs: Figures, numerator: Floats, waited: Floats, tipped: Floats) -> tuple[float, Floats]:
    """Maximum likelihood, with n* as the median of an exponential wait, censored where no tip came."""
    exposure = math.log(2) * waited / numerator

    def loss(weights: Floats) -> tuple[float, Floats]:
        log_drift = inputs @ weights
        expected = exposure * np.exp(np.minimum(log_drift, 50))
        value = float(np.mean(expected - tipped * (log_drift - np.log(numerator))))
        return value, inputs.T @ (expected - tipped) / len(tipped)

    return _minimise(loss, inputs.shape[1])


def _waits(batch: Runs) -> tuple[Tensor, Tensor]:
    """For each step: the tokens until the next onset or the reply's end, and whether it was an onset."""
    steps, length = torch.arange(batch.live.shape[1]), batch.live.sum(1, keepdim=True)
    coming = torch.where(batch.outcome.onset & batch.live, steps, length).flip(1).cummin(1).values.flip(1)
    return coming - steps + 0.5, coming < length


def fit_spin_space(batches: Sequence[Runs]) -> SpinSpace:
    """Fit the axis, then risk and n* on spins from axes that did not see the row."""

    def gather(parts: Sequence[Tensor], masks: Sequence[Tensor]) -> Tensor:
        return torch.cat([part[mask] for part, mask in zip(parts, masks, strict=True)]).double()

    usable = [_usable(batch) for batch in batches]
    lags = torch.arange(max(batch.live.shape[1] for batch in batches))
    states = gather([batch.states for batch in batches], usable)
    spins = (gather([_ahead(batch, FORESIGHT**lags) for batch in batches], usable) / HAZARD_FLOOR).log1p()
    folds = gather([_fold(batch) for batch in batches], usable)
    blank = SpinSpace.blank(states.shape[1])
    held_out = [fit_probe(states[folds != fold], spins[folds != fold], SHRINKAGE) for fold in range(FOLDS)]

    evidence = gather([batch.evidence for batch in batches], usable).numpy()
    waited, tipped = (gather(parts, usable).numpy() for parts in zip(*map(_waits, batches), strict=True))
    fits = []
    for good_attention in GOOD_ATTENTIONS:
        attention = torch.tensor([good_attention, BAD_ATTENTION]).float()
        spaces = [replace(blank, axis=one.axis, offset=one.offset, attention=attention) for one in held_out]
        context = gather([_contexts(spaces, batch) for batch in batches], usable)
        for margin in ORIGIN_MARGINS:
            origin = lean(context, GOOD).max() + margin
            numerator = (origin - lean(context, GOOD)) * context[:, GOOD, 0]
            loss, drift_weights = _fit_drift(features(evidence), numerator.numpy(), waited, tipped)
            fits.append((loss, attention, origin.float(), torch.tensor(drift_weights).float()))
    _, attention, origin, drift = min(fits, key=lambda fit: fit[0])

    hazard = gather([_ahead(batch, lags < HORIZON) for batch in batches], usable).clamp(max=1)
    risk_weights = _fit_risk(risk_features(context.numpy(), evidence), (1 - (1 - hazard) ** HORIZON).numpy())
    probe = fit_probe(states, spins, SHRINKAGE)
    return SpinSpace(probe.axis, probe.offset, attention, torch.tensor(risk_weights).float(), origin, drift)
