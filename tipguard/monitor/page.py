"""Comparisons as one self-contained HTML page, with a plot of gap, risk and n*."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tipguard.monitor.comparison import Comparison, show_n_star
from tipguard.monitor.report import Report
from tipguard.monitor.templates import fill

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


def render_page(comparisons: Sequence[Comparison]) -> str:
    return fill(
        "page.html",
        comparisons=comparisons,
        panels=_panels,
        x=_x,
        show_n_star=show_n_star,
        left=LEFT,
        width=WIDTH,
        height=HEIGHT,
    )
