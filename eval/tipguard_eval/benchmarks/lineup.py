"""Which methods a benchmark runs: no guard, the guard, and each peer at its tuned and its usual setting."""

from collections.abc import Callable, Sequence

import numpy as np

from tipguard_eval.harness.lab import Lab
from tipguard_eval.harness.method import UNGUARDED, Method, Peer
from tipguard_eval.methods import guard
from tipguard_eval.methods.ablations import ABLATIONS
from tipguard_eval.report.result import Figures, Target


def guards(lab: Lab, curve: bool = False) -> list[Method]:
    """No guard, then the forms of the guard that were asked for. A quick run has no curve unasked."""
    points = guard.CURVE_POINTS if curve and (lab.only or not lab.quick) else []
    ablations = [method for method in ABLATIONS if method.name in lab.only]
    return [UNGUARDED, *lab.chosen([guard.DEFAULT, *points]), *ablations]


def nearest(trials: dict[str, Figures], targets: Sequence[Target]) -> str:
    """The setting whose shortfalls from the guard's targets sum to least. The first target breaks ties."""

    def distance(label: str) -> tuple[float, float]:
        shortfalls = np.nan_to_num([target.shortfall(trials[label]) for target in targets], nan=np.inf)
        return shortfalls.clip(min=0).sum(), shortfalls[0]

    return min(trials, key=distance)


def tune(
    lab: Lab,
    peers: Sequence[Peer],
    measure: Callable[[list[Method]], dict[str, Figures]],
    targets: Sequence[Target],
    with_usual: bool = True,
) -> tuple[list[Method], dict[str, Figures]]:
    """The peers' settings to report, and every setting's figures from `measure`, which uses the tune split.

    A quick run tunes nothing, and reports the usual settings.
    """
    peers = lab.chosen(peers)
    if lab.quick or not peers:
        return [peer.usual for peer in peers], {}
    trials = measure([method for peer in peers for method in peer.grid])
    methods = {}
    for peer in peers:
        grid = {method.label: method for method in peer.grid}
        best = nearest({label: trials[label] for label in grid}, targets)
        methods[best] = grid[best]
        if with_usual:
            methods[peer.usual.label] = peer.usual
    return list(methods.values()), trials
