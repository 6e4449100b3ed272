"""Fitting a whole basin from examples whose final-layer states are known, and cross-validating it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import mannwhitneyu
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tipguard.basins.fitted.basin import Card, Fitted, Quality, recent_mean
from tipguard.basins.fitted.verdict import Verdict
from tipguard.basins.inputs import Lab
from tipguard.basins.spins import EVIDENCE, Outcome, SpinSpace
from tipguard.fitting.forecast import FEWEST_STEPS_AHEAD, Runs, fit_spin_space
from tipguard.fitting.regression import Pooled, Regression
from tipguard.fitting.wording import Counts, fit_nearness, fit_wording
from tipguard.model.states import States

GOOD, BAD, BACKGROUND = range(3)  # the sides
FOLDS = 5
ALARM_MARGIN = 2.0  # standard deviations past the good replies' mean, at which a reply has tipped
CAUTION = 4.0  # standard deviations of the good replies' scores
DRIFT_DISCOUNTS = (0.88, 0.66)  # on a reply's nearness: alone, and where prompts already tell when to steer
SLOPES = (0.5, 3.0)  # log-odds per standard deviation of a side's scores: the least and the most
FORECAST_STEPS = 96  # tokens of each example that the forecast is fitted on


class Traced(NamedTuple):
    """The examples of which every state is kept. They are a fair sample of each side."""

    examples: Tensor  # (rows,) their numbers
    prompts: Tensor  # (rows, window, size) the last states of their prompts
    counted: Tensor  # (rows, window)
    replies: Sequence[Tensor]  # each (length, size)


class ReadExamples(NamedTuple):
    """All that was read from the examples."""

    sides: Tensor  # (examples,)
    groups: Sequence[Hashable]  # examples in one group are held out together
    replies: Sequence[Sequence[int]]
    words: Tensor  # the tokens that stand in them as `whole_words`
    memory: float  # with which `pooled` fades
    pooled: Pooled
    traced: Traced
    counts: Counts


class HeldOut(NamedTuple):
    """Each example's probability of being bad, by a fit that had not seen it. In the order given."""

    good: list[float]
    bad: list[float]


def _folds(known: ReadExamples) -> Tensor:
    """Deal out the groups, largest first, each to the fold that has least of its sides."""
    numbers = {group: number for number, group in enumerate(dict.fromkeys(known.groups))}
    groups = np.array([numbers[group] for group in known.groups])
    sizes = np.zeros((len(numbers), 3))
    np.add.at(sizes, (groups, known.sides.numpy()), 1)
    filled, folds = np.zeros((FOLDS, 3)), np.zeros(len(numbers), dtype=np.int64)
    order = np.random.default_rng(0).permutation(len(numbers))
    for group in order[np.argsort(-sizes[order].sum(1), kind="stable")]:
        folds[group] = (filled @ sizes[group]).argmin()
        filled[folds[group]] += sizes[group]
    return torch.tensor(folds[groups])


def _curves(verdict: Verdict, known: ReadExamples, rows: Tensor) -> list[Tensor]:
    """The firmer log-odds after each token of the given traced rows."""
    examples = known.traced.examples[rows].tolist()
    states = pad_sequence([known.traced.replies[row] for row in rows.tolist()])
    tokens = pad_sequence([torch.tensor(known.replies[example]) for example in examples])
    sums, curves = verdict.start(known.pooled.prompt[examples]), []
    for token, state in zip(tokens, states, strict=True):
        sums = verdict.observe(verdict.absorb(sums, token), state)
        curves.append(verdict.log_odds(sums)[1])
    lengths = (len(known.replies[example]) for example in examples)
    return [curve[:length] for curve, length in zip(torch.stack(curves, 1), lengths, strict=True)]


def _cross_validate(
    regression: Regression, known: ReadExamples, on_fit: Callable[[], None]
) -> tuple[Tensor, list[Tensor], float]:
    """The held-out score of every example, those after each token of the traced ones, and their caution."""
    folds, scores, fits = _folds(known), torch.zeros(len(known.sides)), []
    for fold in range(FOLDS):
        weights, fitted = regression.fit(known.sides == BAD, folds != fold)
        scores = torch.where(folds == fold, fitted, scores)
        fits.append(weights)
        on_fit()
    caution = CAUTION * float(scores[known.sides == GOOD].std())
    curves: dict[int, Tensor] = {}
    for fold, weights in enumerate(fits):
        if len(rows := (folds[known.traced.examples] == fold).nonzero()[:, 0]):
            verdict = regression.verdict(weights, caution)
            curves.update(zip(rows.tolist(), _curves(verdict, known, rows), strict=True))
    return scores, [curves[row] for row in range(len(curves))], caution


def _alarm(good: Tensor) -> float:
    """A score that few good replies pass. It is never on the good side of the regression's own divide."""
    return max(0.0, float(good.mean() + ALARM_MARGIN * good.std()))


def _forecast(basin: Fitted, known: ReadExamples, excesses: list[Tensor]) -> SpinSpace:
    """Fit risk and n*. A bad reply tips where its held-out score passes the threshold, or else peaks."""
    traced, sides = known.traced, known.sides[known.traced.examples]
    kept = [states[:FORECAST_STEPS] for states in traced.replies]
    # The fit passes over the end of the longest reply, whose future it takes to be unknown.
    replies = torch.nn.functional.pad(pad_sequence(kept, batch_first=True), (0, 0, 0, FEWEST_STEPS_AHEAD))
    states, steps = torch.cat([traced.prompts[:, -1:], replies[:, :-1]], 1), torch.arange(replies.shape[1])
    live = steps < torch.tensor([len(one) for one in kept])[:, None]
    onsets = torch.tensor([int(excess.clamp(max=0).argmax()) for excess in excesses])
    inside = (steps >= onsets[:, None]) & (sides == BAD)[:, None]
    state = basin.begin(traced.prompts, traced.counted, traced.examples)
    evidence = torch.zeros(*live.shape, EVIDENCE)
    for step, final in enumerate(replies.unbind(1)):
        evidence[:, step, 0], state = basin.force(state), basin.observe(state, States(final, final))
    outcome = Outcome(inside.float(), inside)
    return fit_spin_space([Runs(traced.prompts, traced.counted, states, evidence, outcome, live)])


def fit_basin(
    known: ReadExamples, lab: Lab, card_for: Callable[[Quality], Card], on_fit: Callable[[], None]
) -> tuple[Fitted, HeldOut]:
    """The basin, and how it judged each example. `on_fit` is called FOLDS times."""
    traced, sides, bad = known.traced, known.sides[known.traced.examples], known.sides == BAD
    states = torch.cat(list(traced.replies))
    regression = Regression(known.replies, known.words, known.pooled, states, known.memory)
    scores, curves, caution = _cross_validate(regression, known, on_fit)

    peaks = torch.stack([curve.max() for curve in curves])
    good_scores, bad_scores = scores[known.sides == GOOD], scores[bad]
    threshold = _alarm(good_scores)
    firm = max(threshold, _alarm(peaks[sides == GOOD]))
    tipped = ((peaks >= firm) | (scores[traced.examples] >= threshold)).double()
    spread = ((good_scores.var() + bad_scores.var()) / 2).sqrt().clamp(min=1e-3)
    slope = float(((bad_scores.mean() - good_scores.mean()) / spread).clamp(*SLOPES) / spread)
    quality = Quality(
        auroc=float(mannwhitneyu(bad_scores, good_scores).statistic) / (len(bad_scores) * len(good_scores)),
        false_alarms=float(tipped[sides == GOOD].mean()),
        caught=float(tipped[sides == BAD].mean()),
        good_count=len(good_scores),
        bad_count=len(bad_scores),
    )

    scale, prompts = states.std(0).clamp(min=1e-6), recent_mean(traced.prompts, traced.counted)
    state_sides = sides.repeat_interleave(torch.tensor([len(one) for one in traced.replies]))
    asked = fit_nearness(prompts[sides == BAD], prompts[sides == BACKGROUND], scale, whiten=True)
    drifted = fit_nearness(states[state_sides == BAD], states[state_sides == BACKGROUND], scale, whiten=False)
    basin = Fitted(
        card_for(quality),
        regression.verdict(
            regression.fit(bad, torch.ones_like(bad))[0], caution, slope, threshold, firm - threshold
        ),
        asked,
        drifted.map(lambda part: part * DRIFT_DISCOUNTS[bool(asked.axis.any())]),
        fit_wording(known.counts, lab),
    )
    spins = _forecast(basin, known, [curve - firm for curve in curves])
    held_out = (((side - threshold) * slope).sigmoid().tolist() for side in (good_scores, bad_scores))
    return replace(basin, spins=spins), HeldOut(*held_out)
