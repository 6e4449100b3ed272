"""What a benchmark hands back: tables of figures, targets met or missed, and every reply."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tipguard_eval.measures.intervals import Estimate

type Figures = dict[str, Estimate]


@dataclass(frozen=True)
class Table:
    """Figures by method. A `brief` table prints without intervals; its JSON has them."""

    title: str
    rows: dict[str, Figures]
    brief: bool = False
    heading: str = "Method"  # of the first column


@dataclass(frozen=True)
class Check:
    """A target beside what was measured. `met` is None when the figure is undefined on these rows."""

    figure: str
    where: str
    value: float
    bound: float
    at_most: bool
    met: bool | None


@dataclass(frozen=True)
class Target:
    figure: str
    bound: float
    at_most: bool

    def shortfall(self, figures: Figures) -> float:
        """How far the figure is on the wrong side of the bound: negative when met with room to spare."""
        excess = figures[self.figure].value - self.bound
        return excess if self.at_most else -excess

    def check(self, figures: Figures, where: str = "") -> Check:
        shortfall = self.shortfall(figures)
        met = True if shortfall <= 0 else False if shortfall > 0 else None
        return Check(self.figure, where, figures[self.figure].value, self.bound, self.at_most, met)


def at_most(figure: str, bound: float) -> Target:
    return Target(figure, bound, at_most=True)


def at_least(figure: str, bound: float) -> Target:
    return Target(figure, bound, at_most=False)


@dataclass
class Result:
    """`models` says which model played each part. `replies` go to a file of their own, not into the JSON."""

    models: dict[str, str]
    tables: dict[str, Table] = field(default_factory=dict)
    targets: list[Check] = field(default_factory=list)
    replies: list[dict[str, Any]] = field(default_factory=list)

    def add(
        self, key: str, title: str, rows: Mapping[str, Figures], brief: bool = False, heading: str = "Method"
    ) -> None:
        if rows:
            self.tables[key] = Table(title, dict(rows), brief, heading)

    def check(self, targets: Iterable[Target], figures: Figures | None, where: str = "") -> None:
        """Hold the guard's figures, if it ran, against its targets."""
        if figures:
            self.targets += [target.check(figures, where) for target in targets if target.figure in figures]
