"""Choosing a threshold from the risks of sound replies."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from scipy.stats import beta

from tipguard.monitor.reply import DECIMALS

LOWEST = 0.1  # under this a reply has not begun to tip, however clean the traffic is
ALARMS = 3  # that the rate must allow among the replies, or they are too few


class Tuned(NamedTuple):
    threshold: float
    flagged: int  # of the replies
    low: float  # the 95% interval of the share that it flags in further traffic of the same kind
    high: float


def needed(rate: float) -> int:
    return math.ceil(ALARMS / rate)


def tune(risks: Sequence[float], rate: float) -> Tuned:
    """The lowest threshold that is expected to flag at most `rate` of such replies.

    Just above the (k + 1)th highest of n risks, the share flagged follows Beta(k + 1, n - k), whatever their
    distribution. Ties or the floor can put it higher, where Clopper and Pearson's lower end holds.
    """
    ranked, count = sorted(risks, reverse=True), len(risks)
    passed = ranked[math.floor(rate * (count + 1)) - 1]
    threshold = min(1.0, max(LOWEST, round(round(passed, DECIMALS) + 10**-DECIMALS, DECIMALS)))
    flagged = sum(risk >= threshold for risk in ranked)
    low = beta.ppf(0.025, flagged, count - flagged + 1) if flagged else 0.0
    high = beta.ppf(0.975, flagged + 1, count - flagged) if flagged < count else 1.0
    return Tuned(threshold, flagged, float(low), float(high))
