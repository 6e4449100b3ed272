"""Fig. 4 of the tipping paper."""

from typing import Any

import numpy as np

from tipguard_eval.papers.figures.canvas import FAINT, label, panels, whole_ticks
from tipguard_eval.papers.results import Result


def _paths(tracks: Any, distances: Any, paths: Result) -> None:
    basis = np.linalg.svd(paths["path"][0], full_matrices=False)[2][:2].T
    for name, track in zip(paths["names"], (paths["path"] @ basis).swapaxes(0, 1), strict=True):
        (line,) = tracks.plot(*track.T, ".-", label=name, alpha=0.8)
        tracks.plot(*track[0], "o", color=line.get_color(), fillstyle="none", markersize=11)
    tracks.set_aspect("equal", "datalim")
    label(tracks, "Token paths (ring: on entry)", "First principal direction", "Second principal direction")
    for pair, separation in zip(paths["pairs"], paths["separations"].T, strict=True):
        distances.plot(separation, ".-", label=pair)
    whole_ticks(distances.xaxis)
    label(distances, "Distances between tokens", "Layer L", "Distance")


def _clusters(axes: Any, clusters: Result) -> None:
    for run, curve in enumerate(clusters["simulated"]):
        axes.plot(
            clusters["layers"], curve, ".", color=FAINT, markersize=3, label=None if run else "simulations"
        )
    axes.plot(clusters["layers"], clusters["predicted"], label="Eq. 2")
    for key, name, style in (("onset", "L_c", "--"), ("printed_onset", "N/2F̄", ":")):
        if clusters[key] <= clusters["layers"][-1]:
            axes.axvline(clusters[key], color="black", linestyle=style, linewidth=1, label=name)
    label(
        axes,
        f"{len(clusters['sizes'])} species, {sum(clusters['sizes']):,} tokens",
        "Layer L",
        "Largest cluster G",
    )


def _model(axes: Any, model: Result, kind: str) -> None:
    for index, curve in enumerate(model[kind]):
        axes.plot(curve["measured"], ".-", color=f"C{index}", label=f"cosine > {curve['threshold']}")
        axes.plot(curve["predicted"], ":", color=f"C{index}")
    axes.plot([], ":", color=FAINT, label="Eq. 2 for one species with as many links")
    axes.set_ylim(-0.03, 1.03)
    whole_ticks(axes.xaxis)
    label(axes, f"{model['model'][-28:]}, {kind} states", "Layer L", "Largest cluster G")


def layers(result: Result) -> Any:
    """Token paths, Eq. 2 against simulation, and a real model's layers if one was measured."""
    model = result["model"]
    figure, axes = panels(2 if model else 1, 3)
    _paths(axes[0], axes[1], result["paths"])
    _clusters(axes[2], result["clusters"])
    if model:
        _model(axes[3], model, "raw")
        _model(axes[4], model, "centred")
        axes[5].legend(*axes[4].get_legend_handles_labels(), loc="center left", frameon=False)
        axes[5].axis("off")
        for panel in axes[3:5]:
            panel.get_legend().remove()
    return figure
