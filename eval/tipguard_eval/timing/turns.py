"""The one timer: jobs that are to be compared run in turn, so that a machine's drift falls on all alike."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple


class Turns[Value](NamedTuple):
    """One job's time and result in each round."""

    seconds: list[float]
    values: list[Value]


def in_turn[Value](
    jobs: Mapping[str, Callable[[], Value]], rounds: Iterable[int], clock: Callable[[], float]
) -> dict[str, Turns[Value]]:
    """Run every job once in each round: in the given order in even rounds, and backwards in odd ones."""
    turns: dict[str, Turns[Value]] = {name: Turns([], []) for name in jobs}
    for number in rounds:
        for name in reversed(list(jobs)) if number % 2 else jobs:
            start = clock()
            value = jobs[name]()
            turns[name].seconds.append(clock() - start)
            turns[name].values.append(value)
    return turns
