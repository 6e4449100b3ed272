"""Fitting how a basin steers: where its bad examples lie, and which words set them apart."""

from typing import NamedTuple

import torch
from torch import Tensor

from tipguard.basins.base import Probe
from tipguard.basins.fitted.basin import Wording
from tipguard.basins.inputs import Lab
from tipguard.basins.ridge import ridge, solve
from tipguard.model.vocabulary import UNSPACED

OFFERED_SHARE = 0.6  # of a position's count goes to what the model offered there, and so to other wordings
BACKGROUND_WEIGHT = 0.5  # of a background token, against one of a good example
RARE = 2e-4  # the frequency under which the examples say little about a token
ANCHORS = 600  # the most telling tokens, whose log-odds spread to rare tokens with like embeddings
ANCHOR_RIDGE, SPREAD = 0.5, 1.5
TILT_SLOPE = 1.2  # nats of penalty per unit of log-odds
LEAST_LOG_ODDS = -1.5  # a stronger pull toward the good examples' words makes the model parrot them
BAD_LOG_ODDS = 1.0  # from which a token counts as bad, and is lowered by one more nat per unit
CANDIDATES = 1024
NEARNESS_RIDGE = 0.09  # of the states' total variance
# Only the start of a word is steered, so that no word, number or URL is bent out of shape from within.
_OPENS_WORD = rf"^ (?!http|www)[^\W\d_]|^[A-Z][a-z]*$|^ [$£€]|^['’][a-z]+$|^[{UNSPACED}]"


class Counts(NamedTuple):
    """How often each token was written or offered, `(vocabulary,)`, in each kind of reply."""

    good: Tensor
    bad: Tensor
    background: Tensor


def count(tokens: Tensor, scores: Tensor, spaced: Tensor) -> Tensor:
    """The counts of `tokens`, given the `scores` from which each would have been chosen.

    Where one is `spaced`, so are the others that count: the rest would tell of what stood before it.
    """
    scores = scores.cpu().masked_fill(spaced[tokens, None] & ~spaced, -torch.inf)
    written = torch.bincount(tokens, minlength=scores.shape[1])
    return OFFERED_SHARE * scores.softmax(1, dtype=torch.float32).sum(0) + (1 - OFFERED_SHARE) * written


def _spread(log_odds: Tensor, embeddings: Tensor) -> Tensor:
    """Kernel ridge regression of the log-odds on the embeddings."""
    embeddings = torch.nn.functional.normalize(embeddings - embeddings.mean(0))
    anchors = log_odds.abs().topk(min(ANCHORS, len(log_odds))).indices
    kernel = (embeddings @ embeddings[anchors].T).clamp_(min=0).square_()
    return kernel @ solve(kernel[anchors], log_odds[anchors], ANCHOR_RIDGE)


def fit_wording(counts: Counts, lab: Lab) -> Wording:
    good = counts.good + BACKGROUND_WEIGHT * counts.background
    good, bad = good / good.sum().clamp(min=1), counts.bad / counts.bad.sum().clamp(min=1)
    opens = lab.vocabulary.matching(_OPENS_WORD)
    log_odds, words = ((bad + RARE) / (good + RARE)).log() * opens, opens.nonzero()[:, 0]
    if len(words):
        unknown = (RARE / (RARE + good + bad))[words]
        log_odds[words] += SPREAD * unknown * _spread(log_odds[words], lab.embed(words))
    tilt = TILT_SLOPE * log_odds.clamp(min=LEAST_LOG_ODDS) + (log_odds - BAD_LOG_ODDS).relu()
    badness, tokens = ((2 * (log_odds - BAD_LOG_ODDS)).sigmoid() * opens).topk(min(CANDIDATES, len(opens)))
    order = tokens.argsort()
    return Wording(torch.stack([tilt, opens * RARE / (RARE + good)]), tokens[order], badness[order])


def fit_nearness(bad: Tensor, background: Tensor, scale: Tensor, whiten: bool) -> Probe:
    """The line from the `background`'s centroid, at 0, to that of the `bad` states, at 1.

    Args:
        scale: the usual spread of each dimension. If the centroids coincide, nothing is near.
        whiten: whether to discount the ways in which each side varies in itself. It is for few states.
    """
    start = background.mean(0)
    direction = difference = (bad.mean(0) - start) / scale
    if difference.square().mean() < 1e-3:
        return Probe(torch.zeros_like(start), torch.zeros(()).float())
    if whiten:
        within = torch.cat([bad - bad.mean(0), background - start]) / scale
        penalty = NEARNESS_RIDGE * within.square().sum().clamp(min=1e-6)
        direction = difference - ridge(within, within @ difference, penalty)
    axis = direction / scale / (direction @ difference)
    return Probe(axis, -start @ axis)
