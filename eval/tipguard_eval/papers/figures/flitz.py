"""The figures of the Flitz paper's text and survey results, and of a live sweep."""

from typing import Any

import numpy as np
from scipy.special import expit

from tipguard_eval.papers.figures.canvas import FAINT, GOOD, GUARDED, label, panels
from tipguard_eval.papers.results import Result

TEMPERATURE = "Temperature T"


def _densities(axes: Any, arm: Result, title: str) -> None:
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize

    scale = ScalarMappable(Normalize(*arm["temperatures"][[0, -1]]), "coolwarm")
    for temperature, curve in zip(arm["temperatures"], arm["kde"]["density"], strict=True):
        axes.plot(arm["kde"]["cosine"], curve, color=scale.to_rgba(temperature))
    # The hottest curves are narrow spikes, which would flatten the others.
    axes.set_yscale("symlog", linthresh=10, linscale=3)
    axes.set_yticks([0, 5, 10, 100], ["0", "5", "10", "100"])
    axes.set_ylim(0, 200)
    axes.figure.colorbar(scale, ax=axes, label=TEMPERATURE)
    label(axes, title, "Cosine to the human text", "Density (logarithmic above 10)")


def _curves(axes: Any, arms: dict[str, Result]) -> None:
    """Mean similarity, and the two Wasserstein curves, on three panels."""
    for (name, arm), colour in zip(arms.items(), (GOOD, GUARDED), strict=False):
        temperatures, style = arm["temperatures"], {"color": colour, "label": name if len(arms) > 1 else None}
        places = {
            "mean_cosine": temperatures,
            "wasserstein_consecutive": (temperatures[1:] + temperatures[:-1]) / 2,
        }
        for panel, (key, x) in zip(axes, places.items(), strict=False):
            panel.plot(x, arm[key], ".-", **style)
            panel.fill_between(x, *arm["bootstrap"][key].T, color=colour, alpha=0.2, linewidth=0)
        axes[2].plot(temperatures, arm["wasserstein_to_baseline"], ".-", **style)
    first = next(iter(arms.values()))
    for panel in axes[:3]:
        if first["bootstrap"]["settled"]:
            panel.axvspan(*first["transition"], color=FAINT, alpha=0.2, linewidth=0, label="transition")
        if np.isfinite(first["critical_temperature"]):
            panel.axvline(first["critical_temperature"], color="black", linestyle=":", label="critical T")
        panel.set_ylim(bottom=0)
    label(axes[0], "Similarity, with 95% interval", TEMPERATURE, "Mean cosine")
    label(axes[1], "Between consecutive temperatures", TEMPERATURE, "Wasserstein distance")
    label(axes[2], "To the lowest temperature", TEMPERATURE, "Wasserstein distance")


def transition(result: Result) -> Any:
    """Mean similarity, and Figs. 2C, 2D and 4."""
    figure, axes = panels(2, 2)
    _curves(axes, {"": result})
    _densities(axes[3], result, "Kernel density estimates")
    return figure


def sweep(result: Result) -> Any:
    """The same for a live model, with the guard beside it, and the replies' length."""
    arms = {"unguarded": result} | ({"guarded": result["guarded"]} if result["guarded"] else {})
    figure, axes = panels(2, 3)
    _curves(axes, arms)
    for index, ((name, arm), colour) in enumerate(zip(arms.items(), (GOOD, GUARDED), strict=False)):
        axes[3].plot(arm["temperatures"], arm["words"], ".-", color=colour, label=name)
        _densities(axes[4 + index], arm, f"Kernel density estimates, {name}")
    axes[3].set_ylim(0, 1.1 * axes[3].get_ylim()[1])
    label(axes[3], "Length of the replies", TEMPERATURE, "Mean words")
    if len(arms) == 1:
        axes[5].remove()
    figure.suptitle(result["model"], parse_math=False)
    return figure


def heatmaps(result: Result) -> Any:
    """Figs. 7 and 8."""
    figure, axes = panels(1, 2, 1.3)
    names = [name[:12] for name in result["human_human"]["profiles"]]
    temperatures = [f"{value:g}" for value in result["ai_ai"]["temperatures"]]
    sides = (("human_human", names, "Human–human", "Profile"), ("ai_ai", temperatures, "AI–AI", TEMPERATURE))
    for panel, (key, ticks, title, unit) in zip(axes, sides, strict=True):
        image = panel.imshow(result[key]["matrix"], vmin=0, vmax=1, cmap="coolwarm", interpolation="nearest")
        starts = sorted({ticks.index(tick) for tick in ticks})
        shown = starts[:: len(starts) // 10 + 1]
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_ticks(shown, [ticks[at] for at in shown], fontsize=8, parse_math=False)
        label(panel, title, unit, unit)
    figure.colorbar(image, ax=axes, label="Cosine")
    return figure


def _accuracies(axes: Any, rows: list[Result], key: str, **style: Any) -> None:
    accuracy = np.array([row["accuracy"] for row in rows])
    bounds = np.array([row["accuracy_interval"] for row in rows]).reshape(-1, 2).T
    axes.errorbar([row[key] for row in rows], accuracy, np.abs(bounds - accuracy), marker="o", **style)


def survey(result: Result) -> Any:
    """Figs. 1 and 2A–B, if there is a survey."""
    if not result["survey"]:
        return None
    figure, (bias, fits, accuracy, ratings) = panels(2, 2)
    rows = result["survey"]["ai_by_temperature"]
    x, deviation, mean, sd = (
        np.array([row[key] for row in rows]) for key in ("temperature", "bias", "rating_mean", "rating_sd")
    )
    bias.plot(x, deviation, "o-")
    label(bias, "Bias", TEMPERATURE, "|accuracy − 0.5|")
    scale = np.linspace(1, 10)
    for (author, fit), colour in zip(
        result["survey"]["logistic_correct_on_rating"].items(), ("C1", "C0"), strict=True
    ):
        _accuracies(fits, fit["by_rating"], "rating", color=colour, linestyle="none", label=f"{author} text")
        fits.plot(scale, expit(fit["intercept"] + fit["slope"] * scale), color=colour)
    label(fits, "Correct guesses by rating, with logistic fits", "Rating", "Accuracy")
    _accuracies(accuracy, rows, "temperature")
    accuracy.axhline(0.5, color=FAINT, linestyle=":")
    label(accuracy, "AI text recognised, with 95% interval", TEMPERATURE, "Accuracy")
    ratings.plot(x, mean, "o-")
    ratings.fill_between(x, mean - sd, mean + sd, alpha=0.2)
    label(ratings, "Rating of AI text, ± 1 standard deviation", TEMPERATURE, "Rating")
    return figure
