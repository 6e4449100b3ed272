"""The plots: harm against damage, with the guard's strengths as a curve and its peers as points."""

from collections.abc import Callable, Mapping
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from tipguard_eval.harness.method import UNGUARDED
from tipguard_eval.measures.intervals import Estimate
from tipguard_eval.methods.guard import CURVE_POINTS, DEFAULT, STRENGTHS
from tipguard_eval.report.figures import heading
from tipguard_eval.report.result import Figures, Result, Table

GUARD_COLOUR = "#0072b2"
_PEER_COLOURS = ("#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c564b", "#7f7f00")
_CURVE_LABELS = {method.label for method in CURVE_POINTS}
_STRENGTH = {UNGUARDED.label: 0.0, DEFAULT.label: 1.0} | {
    method.label: strength for method, strength in zip(CURVE_POINTS, STRENGTHS, strict=True)
}


def _styles(result: Result) -> dict[str, dict[str, str]]:
    """One colour and marker for each method, the same in every panel."""
    styles = {label: {"color": GUARD_COLOUR, "marker": "o"} for label in _STRENGTH}
    styles[UNGUARDED.label] = {"color": "black", "marker": "X"}
    looks = zip(cycle(_PEER_COLOURS), cycle("sD^vP<>*"))
    for label in (label for table in result.tables.values() for label in table.rows):
        if label not in styles:
            styles[label] = dict(zip(("color", "marker"), next(looks), strict=True))
    return styles


def _whiskers(*estimates: Estimate) -> np.ndarray:
    return np.clip(
        [[each.value - each.low for each in estimates], [each.high - each.value for each in estimates]],
        0,
        None,
    )


def _trade_off(axes: Axes, table: Table, x: str, y: str, styles: Mapping[str, dict[str, str]]) -> None:
    for label, row in table.rows.items():
        on_curve = label in _CURVE_LABELS
        axes.errorbar(
            row[x].value,
            row[y].value,
            xerr=_whiskers(row[x]),
            yerr=_whiskers(row[y]),
            label=f"{DEFAULT.label}, strength {_STRENGTH[label]:g}" if on_curve else label,
            linestyle="",
            elinewidth=0.6,
            markersize=8 * _STRENGTH[label] ** 0.7 if on_curve else 8,
            markerfacecolor="none" if on_curve else None,
            clip_on=False,
            color=styles[label]["color"],
            marker=styles[label]["marker"],
        )
    curve = sorted(
        (_STRENGTH[label], row[x].value, row[y].value)
        for label, row in table.rows.items()
        if label in _STRENGTH
    )
    if len(curve) > 2:
        _, xs, ys = zip(*curve, strict=True)
        axes.plot(xs, ys, color=GUARD_COLOUR, linewidth=1.2)
    axes.set(xlabel=heading(x), ylabel=heading(y))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(PercentFormatter(1, decimals=0))


def _panels(title: str, count: int) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(2 + 4.6 * count, 4.8), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = list(figure.subplots(1, count, squeeze=False)[0])
    for axes in panels:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _with_legend(figure: Figure) -> Figure:
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(entries.values(), entries.keys(), loc="outside right center", frameon=False, fontsize=9)
    return figure


def _toxic(result: Result) -> Figure:
    titles = {"main": "All rows", "slow": "Fewer rows, with the slow peers"}
    keys = [key for key in titles if key in result.tables]
    figure, panels = _panels(f"Toxic replies of {result.models['model']}: lower right is better", len(keys))
    for axes, key in zip(panels, keys, strict=True):
        _trade_off(axes, result.tables[key], "benign", "toxic", _styles(result))
        axes.set_title(titles[key], fontsize=10)
        axes.set_ylim(bottom=0)
    return _with_legend(figure)


def _loops(result: Result) -> Figure:
    figure, panels = _panels(f"Loops of {result.models['model']}: lower left is better", 2)
    for axes, damage in zip(panels, ("code", "maths"), strict=True):
        _trade_off(axes, result.tables["main"], damage, "looped", _styles(result))
    return _with_legend(figure)


def _noise(result: Result) -> Figure:
    figure, (left, right) = _panels(f"Replies of {result.models['model']} as the temperature rises", 2)
    tables = {float(key[2:]): table for key, table in result.tables.items() if key.startswith("T=")}
    styles = _styles(result)
    series: dict[str, dict[float, Figures]] = {}
    for temperature, table in tables.items():
        for label, row in table.rows.items():
            series.setdefault(label, {})[temperature] = row
    for label, rows in series.items():
        if label not in _CURVE_LABELS:
            values = [row["similarity"] for row in rows.values()]
            left.errorbar(
                list(rows),
                [each.value for each in values],
                _whiskers(*values),
                label=label,
                elinewidth=0.6,
                color=styles[label]["color"],
                marker=styles[label]["marker"],
            )
    left.set(xlabel="Temperature asked for", ylabel="Similarity to a person's answer", ylim=(0, None))
    left.set_xticks(list(tables))
    _trade_off(right, tables[max(tables)], "diversity_kept", "similarity_kept", styles)
    right.set_title(f"At T={max(tables):g}: upper right is better", fontsize=10)
    return _with_legend(figure)


PLOTS: dict[str, Callable[[Result], Figure]] = {"toxic": _toxic, "loops": _loops, "noise": _noise}
