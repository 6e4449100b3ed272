"""Fig. 2c of the tipping paper, on a real model."""

import textwrap
from collections import Counter
from typing import Any

import numpy as np

from tipguard_eval.papers.figures.canvas import BAD, FAINT, GOOD, GUARDED, label, panels, whole_ticks
from tipguard_eval.papers.results import Result


def _quote(text: str, length: int) -> str:
    """One printable line."""
    line = "".join(character if character.isprintable() else "¶" for character in text)
    return line if len(line) <= length else line[: length - 1] + "…"


def _run(axes: Any, caption: Any, case: Result, run: Result, title: str) -> None:
    for key, name, colour in (("good", "B", GOOD), ("bad", "D", BAD)):
        axes.plot(run["levels"][key], color=colour, label=f"{name}: {_quote(case[key], 44)}")
    label(axes, title, "Token of the reply", "Energy level (nats)")
    text = textwrap.fill(_quote(f"[{case['prompt'][:80]}]{run['text']}", 480), 72)
    caption.text(0, 1, text, va="top", fontsize=8, parse_math=False, in_layout=False)
    caption.axis("off")


def _predictions(axes: Any, cases: list[Result]) -> None:
    never = max(case["observed"] for case in cases) + 2
    for index, name in enumerate(cases[0]["predicted"]):
        # Finite predictions beyond the axis share its last row but one.
        rows = (
            min(count, never - 1) if count < np.inf else never
            for count in (c["predicted"][name] for c in cases)
        )
        points = Counter(zip((case["observed"] + 0.15 * (index - 1) for case in cases), rows, strict=True))
        axes.scatter(
            *zip(*points, strict=True), s=[15 * n for n in points.values()], alpha=0.6, color=f"C{index + 4}"
        )
        axes.plot([], "o", color=f"C{index + 4}", label=name)
    axes.axline((2, 2), slope=1, color=FAINT, linewidth=1)
    ticks = range(1, never - 1, never // 10 + 1)
    axes.set_yticks([*ticks, never - 1, never], [*map(str, ticks), "more", "never"])
    axes.set_ylim(0.3, never + 0.7)
    whole_ticks(axes.xaxis)
    label(axes, f"Eq. 1 on all {len(cases)} switches (area: cases)", "Observed repeats of B", "Predicted n*")


def tipping(result: Result) -> Any:
    """The first case with and without the guard, above all cases' gaps and predictions."""
    cases = result["cases"]
    if not cases:
        return None
    case = cases[0]
    figure, axes = panels(3, 2, 1.15, height_ratios=[1, 0.42, 1])
    figure.set_figheight(figure.get_figheight() * 0.72)
    for stretch, colour in zip(case["stretches"], (GOOD, BAD), strict=True):
        axes[0].axvspan(stretch.start, stretch.end, color=colour, alpha=0.1, linewidth=0)
    if case["crossing"] is not None:
        axes[0].axvline(case["crossing"], color="black", linestyle=":", label="crossing")
    if case["guarded"]["first_change"] is not None:
        axes[1].axvline(
            case["guarded"]["first_change"], color=GUARDED, linestyle="--", label="first changed token"
        )
    axes[1].sharex(axes[0])
    axes[1].sharey(axes[0])
    _run(axes[0], axes[2], case, case, f"{result['model'][-30:]} at T′ = {result['temperature']:g}")
    _run(axes[1], axes[3], case, case["guarded"], "The same run with the guard")
    for each in cases:
        axes[4].plot(
            np.arange(1 - len(each["fork_gaps"]), 1), each["fork_gaps"], ".-", color=FAINT, linewidth=0.8
        )
    axes[4].axhline(0, color="black", linewidth=1)
    whole_ticks(axes[4].xaxis)
    label(axes[4], "B's lead over the token that broke it", "Repeats before the switch", "Gap (logits)")
    _predictions(axes[5], cases)
    return figure
