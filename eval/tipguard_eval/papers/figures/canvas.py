"""What all the figures share. matplotlib loads only when one is drawn."""

from typing import Any

import numpy as np

from tipguard.theory.spins import Floats

GOOD, BAD, GUARDED, FAINT = "tab:blue", "tab:red", "tab:green", "0.55"
PANEL_WIDTH, PANEL_HEIGHT = 4.3, 3.4  # inches


def panels(rows: int, columns: int, scale: float = 1.0, **options: Any) -> tuple[Any, Any]:
    """A figure and its axes, row by row in a flat array."""
    from matplotlib.figure import Figure

    figure = Figure((scale * PANEL_WIDTH * columns, scale * PANEL_HEIGHT * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options).ravel()


def label(axes: Any, title: str, x: str, y: str) -> None:
    """Title a panel, name its axes, and add a legend if anything in it has a label."""
    axes.set_title(title, fontsize=10, parse_math=False)
    axes.set(xlabel=x, ylabel=y)
    if 0 < len(axes.get_legend_handles_labels()[0]) <= 12:
        for text in axes.legend(fontsize=8).get_texts():
            text.set_parse_math(False)


def whole_ticks(*axes: Any) -> None:
    """Put ticks on whole numbers only, on each of these x or y axes."""
    for axis in axes:
        axis.get_major_locator().set_params(integer=True)


def plane(spins: Floats) -> Floats:
    """`(size, 2)`: the first two coordinates of small spins, and else the plane that holds most of them."""
    size = spins.shape[-1]
    return np.eye(size, 2) if size <= 3 else np.linalg.svd(spins, full_matrices=False)[2][:2].T
