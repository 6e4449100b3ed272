"""Figs. 2a–b and 3 of the tipping paper, and the remedies."""

from collections import Counter
from typing import Any

import numpy as np

from tipguard_eval.papers.figures.canvas import FAINT, label, panels, plane, whole_ticks
from tipguard_eval.papers.results import Result


def _levels(axes: Any, trace: Result, name: str) -> None:
    steps, names = np.arange(1, len(trace["reply"]) + 1), list(trace["spins"])
    for index, (token, levels) in enumerate(zip(names, trace["levels"].T, strict=True)):
        chosen = np.array(trace["reply"]) == token
        axes.plot(steps, levels, color=f"C{index}", linewidth=1, label=token)
        axes.plot(steps[chosen], levels[chosen], "o", color=f"C{index}", markersize=3.5)
    tips = np.cumsum([run["n_star"] for run in trace["predicted"]])
    for index, tip in enumerate(tips[tips < len(steps)]):
        axes.axvline(tip + 0.5, color="black", linestyle=":", label=None if index else "tip, from Eq. 1")
    whole_ticks(axes.xaxis)
    label(axes, f"Energy levels: {name[:30]}", "Step n (a dot marks the token emitted)", "−S·N")


def _path(axes: Any, trace: Result, name: str) -> None:
    basis = plane(np.array(list(trace["spins"].values())))
    for index, (token, spin) in enumerate(trace["spins"].items()):
        x, y = spin @ basis
        axes.plot([0, x], [0, y], "-o", color=f"C{index}", markevery=[1])
        axes.annotate(token, (x, y), (5, 3), textcoords="offset points", color=f"C{index}")
    colours = [f"C{list(trace['spins']).index(token)}" for token in trace["reply"]]
    axes.plot(
        *(trace["contexts"] @ basis).T, color=FAINT, linewidth=1, label="N(n), coloured by the token emitted"
    )
    axes.scatter(*(trace["contexts"] @ basis).T, c=colours, s=10, zorder=3)
    axes.margins(0.12)
    label(axes, f"Path of N: {name[:30]}", "First component", "Second component")


def tips(result: Result) -> Any:
    """Figs. 2a–b and 3a: for each prompt, the energy levels above the path of N."""
    traces = {f"prompt {result['trace']['prompt']}": result["trace"], **result["examples"]}
    figure, axes = panels(2, len(traces))
    for column, (name, trace) in enumerate(traces.items()):
        _levels(axes[column], trace, name)
        _path(axes[len(traces) + column], trace, name)
        if column:
            axes[column].get_legend().remove()
    return figure


def _map(axes: Any, tip: Result) -> None:
    from matplotlib.colors import LogNorm

    axis, n_star = tip["map"]["axis"], tip["map"]["n_star"]
    axes.set_facecolor("0.8")
    mesh = axes.pcolormesh(axis, axis, np.ma.masked_equal(np.minimum(n_star, 300), 0), norm=LogNorm(1, 300))
    axes.figure.colorbar(mesh, ax=axes, label="n*", extend="max")
    axes.plot(*tip["map"]["prompt"], "r*", markersize=10, label="the prompt's mean spin")
    label(axes, f"n* after one spin P (grey: {tip['bad']} at once)", f"P·{tip['good']}", f"P·{tip['bad']}")


def _tipped(axes: Any, curves: dict[str, Result], title: str, bad: str) -> None:
    for name, curve in curves.items():
        axes.plot(np.arange(1, len(curve["tipped"]) + 1), curve["tipped"], ".-", label=name)
    whole_ticks(axes.xaxis)
    label(axes, title, "Step n", f"Share of runs that have emitted {bad}")


def robustness(result: Result) -> Any:
    """Fig. 3b, other W_q and W_k, the broadening at T′ > 0, and the remedies."""
    tip, matrices = result["tip"], result["matrices"]
    figure, axes = panels(2, 2) if tip else panels(1, 1)
    pairs = Counter(zip(matrices["predicted"], matrices["observed"], strict=True))
    axes[0].axline((0, 0), slope=1, color=FAINT, linewidth=1)
    axes[0].scatter(*zip(*pairs, strict=True), s=[12 + 3 * count for count in pairs.values()], zorder=3)
    whole_ticks(axes[0].xaxis, axes[0].yaxis)
    label(axes[0], f"Tokens before the last tip, {matrices['draws']} random W_q, W_k", "Eq. 1", "The head")
    if tip:
        _map(axes[1], tip)
        broadening = {f"T′ = {row['temperature']:g}": row for row in tip["broadening"]}
        _tipped(axes[2], broadening, "Temperature broadens the tip", tip["bad"])
        remedies = {name: warm for name, (_, warm) in tip["remedies"].items()}
        _tipped(axes[3], remedies, f"Remedies at T′ = {remedies['none']['temperature']:g}", tip["bad"])
    return figure
