"""Large-size limits of the bipartite spherical SK model (George et al., arXiv:2505.02879, Eq. 7–8).

The paper does not give these. They follow from the edge of the couplings' spectrum, and the tests hold
them against simulation. `n` and `m` are the sizes of the two species.
"""

import math

from tipguard.theory.spins import require_within

MAX_BETA = 1_000_000


def _roots(n: int, m: int) -> tuple[float, float]:
    require_within("The size of a species", [n, m], 1, math.inf)
    return math.sqrt(n / (n + m)), math.sqrt(m / (n + m))


def critical_beta(n: int, m: int) -> float:
    """The inverse temperature above which the spins freeze along the couplings' top singular vectors."""
    a, c = _roots(n, m)
    return 1 / math.sqrt(a * c)


def energy_limit(beta: float, n: int, m: int) -> float:
    """⟨H⟩/(n + m). As in the paper the measure is exp(+βH), so cold states have a high H."""
    require_within("β", beta, 0, MAX_BETA)
    a, c = _roots(n, m)
    if beta <= critical_beta(n, m):
        return beta * (a * c) ** 2
    return ((a + c) * math.hypot(a - c, 2 * a * c * beta) - 1) / (2 * beta)


def ground_state(n: int, m: int) -> float:
    """The largest H/(n + m)."""
    a, c = _roots(n, m)
    return a * c * (a + c)


def order_limit(beta: float, n: int, m: int) -> float:
    """The order parameter q: the share of the first species' squared length along the frozen direction."""
    a, c = _roots(n, m)
    stiffness = 1 + beta * energy_limit(beta, n, m) / c**2
    return 1 - stiffness / (beta**2 * a * (a + c)) if beta > critical_beta(n, m) else 0.0
