"""How well scores tell bad rows from good ones, averaged over several fits and compared in pairs."""

import numpy as np
from numpy.typing import ArrayLike

from tipguard.theory.spins import Floats
from tipguard_eval.measures.intervals import Estimate, bootstrap


def _wins(scores: ArrayLike, bad: ArrayLike) -> Floats:
    """For each bad and each good row, the share of fits that score the bad one higher. Ties count a half."""
    fits, flags = np.atleast_2d(np.asarray(scores, dtype=float)), np.asarray(bad, dtype=bool)
    signs = sum(np.sign(fit[flags, None] - fit[~flags]) for fit in fits)
    return np.asarray((signs / len(fits) + 1) / 2)


def _over_pairs(values: Floats, bad: ArrayLike, clusters: ArrayLike) -> Estimate:
    flags = np.asarray(bad, dtype=bool)

    def statistic(weights: Floats) -> Floats:
        bads, goods = weights[:, flags], weights[:, ~flags]
        return np.asarray(((bads @ values) * goods).sum(1) / (bads.sum(1) * goods.sum(1)))

    return bootstrap(statistic, clusters)


def mean_auroc(scores: ArrayLike, bad: ArrayLike, clusters: ArrayLike) -> Estimate:
    """The mean AUROC of `scores`, `(fits, rows)` or `(rows,)`. The interval resamples rows, not fits."""
    return _over_pairs(_wins(scores, bad), bad, clusters)


def auroc_lead(scores: ArrayLike, rival: ArrayLike, bad: ArrayLike, clusters: ArrayLike) -> Estimate:
    """The mean AUROC of `scores` less the rival's, with both taken on the same resamples."""
    return _over_pairs(_wins(scores, bad) - _wins(rival, bad), bad, clusters)
