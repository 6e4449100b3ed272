"""Comparisons and scans as self-contained HTML pages, with no script."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from tipguard.monitor.report import ACTION_WORDS, Report
from tipguard.monitor.views.comparison import MARKS, RISK_BANDS, Comparison, show_n_star
from tipguard.monitor.views.findings import Tally

LEFT, WIDTH, HEIGHT = 78, 430, 56  # pixels: the labels' margin, and one panel
WIDEST_GAP, FARTHEST = 12, 1000  # nats and tokens; larger values are drawn at the top of their panel


class Panel(NamedTuple):
    label: str
    top: str  # the value at the top of its axis; the bottom is 0
    lines: dict[str, str]  # each basin's SVG points


def _x(position: int, length: int) -> float:
    return round(LEFT + WIDTH * position / max(length - 1, 1), 1)


def _panels(report: Report) -> list[Panel]:
    def lines(series: dict[str, list[float]], height: Callable[[float], float]) -> dict[str, str]:
        return {
            basin: " ".join(
                f"{_x(index, len(values))},{HEIGHT * (1 - min(height(value), 1)):.1f}"
                for index, value in enumerate(values)
            )
            for basin, values in series.items()
        }

    return [
        Panel("gap", f"≥{WIDEST_GAP} nats", lines(report.gap, lambda gap: gap / WIDEST_GAP)),
        Panel("risk", "1", lines(report.risk, lambda risk: risk)),
        Panel("n* (log)", f"≥{FARTHEST}", lines(report.n_star, lambda n: math.log(1 + n, 1 + FARTHEST))),
    ]


def _fill(template: str, **values: object) -> str:
    """Every value is escaped, so a user's text stays text."""
    loader = PackageLoader("tipguard.monitor.views", ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.filters["count"] = "{:,}".format
    return environment.get_template(template).render(
        bands=RISK_BANDS, marks=MARKS, words=ACTION_WORDS, **values
    )


def render_page(comparisons: Sequence[Comparison]) -> str:
    """With a plot of gap, risk and n* for each reply."""
    sizes = {"left": LEFT, "width": WIDTH, "height": HEIGHT}
    return _fill("page.html", comparisons=comparisons, panels=_panels, x=_x, show_n_star=show_n_star, **sizes)


def render_scan(tally: Tally) -> str:
    return _fill("scan_page.html", tally=tally, worst=tally.worst())
