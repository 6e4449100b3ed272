"""Figs. 3 and 5 of the Flitz paper, and the model's true transition beside measured sweeps."""

from typing import Any

import numpy as np

from tipguard_eval.papers.figures.canvas import BAD, FAINT, GOOD, GUARDED, label, panels
from tipguard_eval.papers.flitz.spinglass import SIGNIFICANCE
from tipguard_eval.papers.results import Result


def transition(result: Result) -> Any:
    """Energy and order against T/T_c, with each measured sweep on the same reduced axes."""
    model = result["transition"]
    figure, (energy, order) = panels(1, 2, 1.15)
    reduced = model["reduced_temperature"]
    for axes, key in ((energy, "energy"), (order, "order")):
        axes.axvline(1, color=FAINT, linestyle=":")
        axes.plot(reduced, model["limit"][key], color="black", label="spin glass, closed form")
        axes.plot(
            reduced, model["exact"][key], "o", color="black", fillstyle="none", label="exact Gibbs step"
        )
    energy.plot(reduced, model["printed"]["energy"], "x", color=BAD, label="printed Gibbs step")
    for sweep in result["sweeps"]:
        order.plot(
            sweep["reduced_temperature"],
            sweep["order"],
            ".-",
            label=f"{sweep['name'].rpartition('/')[2][:24]} (measured)",
        )
    label(energy, "Bipartite model, sizes {} and {}".format(*model["sizes"]), "T / T_c", "⟨H⟩ per spin")
    measure = "Order q, or similarity / cold level" if result["sweeps"] else "Order q"
    label(order, "The transition", "T / T_c", measure)
    return figure


def energy(result: Result) -> Any:
    """Fig. 3, and the same values against β_human² + β_AI²."""
    diagram = result["energy"]
    figure, (plane, bowl) = panels(1, 2)
    betas, energies = diagram["betas"], diagram["energy"]
    figure.colorbar(plane.pcolormesh(betas, betas, energies.T), ax=plane, label="⟨βH⟩")
    label(plane, "Energy diagram (Metropolis)", "β_human", "β_AI")
    bowl.plot(np.add.outer(betas**2, betas**2).ravel(), energies.ravel(), ".", color=GOOD)
    bowl.axline(
        (0, 0), slope=diagram["high_temperature_curvature"], color="black", label="high-temperature theory"
    )
    label(
        bowl,
        f"Fit: slope {diagram['curvature']:.3f}, R² = {diagram['r_squared']:.2f}",
        "β_human² + β_AI²",
        "⟨βH⟩",
    )
    return figure


def overlaps(result: Result) -> Any:
    """Fig. 5: the first replicate's histograms, each with its cell's multimodal rate over all replicates."""
    study = result["overlaps"]
    first, betas = study["first_replicate"], study["grid"].betas
    figure, axes = panels(len(betas), len(betas), max(0.42, 2 / len(betas)), sharex=True, sharey=True)
    for index, (cell, (human, ai)) in enumerate(zip(axes, study["cells"], strict=True)):
        plain = first["peaks"][index] <= 1 and first["shapiro_p"][index] >= SIGNIFICANCE
        cell.hist(first["samples"][index], 15, density=True, color=GUARDED if plain else GOOD, alpha=0.6)
        cell.plot(first["kde"]["overlap"], first["kde"]["density"][index], color="black", linewidth=1)
        cell.text(0.03, 0.85, f"{study['multimodal'][index]:.0%}", transform=cell.transAxes, fontsize=9)
        cell.set(xlabel=f"β_AI = {ai:g}", ylabel=f"β_human = {human:g}")
        cell.yaxis.label.set_fontsize(8)
        cell.label_outer()
    figure.suptitle(
        f"Overlaps of one replicate, {study['grid'].step} step. Green: one peak and normal. Blue: not.\n"
        f"In each corner, the share of {study['grid'].replicates} replicates with several peaks. "
        f"Independent draws: {study['rates']['independent draws']['multimodal']:.1%}.",
        fontsize=10,
    )
    return figure
