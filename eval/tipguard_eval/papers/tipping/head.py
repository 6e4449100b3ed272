"""The attention-head results of Johnson and Huo (arXiv:2508.01097): Figs. 2a–b and 3, and the remedies."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from rich.progress import Progress

from tipguard.errors import TipGuardError
from tipguard.theory.head import MAX_TEMPERATURE, Head, Intervention
from tipguard.theory.interventions import annealing, blind_gap_cooling, gap_cooling
from tipguard.theory.layers import near_identity
from tipguard.theory.spins import Floats, as_spins, require_within
from tipguard.theory.tipping import tipping_map
from tipguard_eval.papers.tables import read_json

PAPER_SPINS = {"A": (0.383, -0.321, 0), "B": (0.82, 0, 0), "C": (0, 0, 0.5), "D": (0.866, 0.5, 0)}
FIG_3A_C = (-0.15, -0.2, 0)
MAX_SPINS, MAX_SPIN_SIZE, MAX_COMPONENT = 100, 1024, 1e6
RUNS = 2000
MATRIX_DRAWS, MATRIX_SPREAD = 200, 0.5


@dataclass(frozen=True)
class Spins:
    """Named spins, `(count, size)`, and the head's matrices if they are not the identity."""

    names: list[str]
    values: Floats
    w_q: ArrayLike | None = None
    w_k: ArrayLike | None = None

    @classmethod
    def named(cls, spins: Mapping[str, Any], **matrices: ArrayLike) -> Spins:
        """Check that every name can stand in a prompt and that the spins have one size."""
        if not isinstance(spins, Mapping) or not 2 <= len(spins) <= MAX_SPINS:
            raise TipGuardError(f'`spins` must map 2 to {MAX_SPINS} names to lists: {{"A": [0.4, 0], ...}}.')
        rows: list[Floats] = []
        for name, spin in spins.items():
            if not re.fullmatch(r"\w{1,30}", name):
                raise TipGuardError(f"A spin's name must be up to 30 letters or digits, not {name[:40]!r}.")
            rows.append(as_spins([spin], name, rows[0].shape[1] if rows else None))
        values = np.vstack(rows)
        require_within("The size of a spin", values.shape[1], 1, MAX_SPIN_SIZE)
        require_within("A spin's component", values, -MAX_COMPONENT, MAX_COMPONENT)
        return cls(list(spins), values, **matrices)

    @classmethod
    def read(cls, path: Path | None) -> Spins:
        """The spins in a JSON file, or the paper's."""
        return cls.named(**read_json(path, ["spins"], ["w_q", "w_k"])) if path else cls.named(PAPER_SPINS)

    def head(self, prompt: str) -> Head:
        """The head after `prompt`: names between spaces or commas, or one-letter names run together."""
        names = [
            n for word in re.findall(r"[^\s,]+", prompt) for n in ([word] if word in self.names else word)
        ]
        if not names or not set(names) <= set(self.names):
            raise TipGuardError(f"The prompt {prompt!r} must be made of the spins {', '.join(self.names)}.")
        return Head(self.values[[self.names.index(name) for name in names]], self.values, self.w_q, self.w_k)


def _observed(head: Head, steps: int) -> list[tuple[int, float]]:
    """Runs of one token in the greedy reply. The last has not ended, so its length is infinite."""
    runs = [(int(token), float(len(list(run)))) for token, run in groupby(head.decode(steps).tokens[0])]
    return [*runs[:-1], (runs[-1][0], math.inf)]


def _agree(predicted: list[tuple[int, float]], observed: list[tuple[int, float]]) -> bool:
    return predicted[:-1] == observed[:-1] and predicted[-1][0] == observed[-1][0]


def trace(spins: Spins, prompt: str, steps: int) -> dict[str, Any]:
    """The greedy reply, its context N and energy levels at each step, and each tip as Eq. 1 predicts it."""
    head = spins.head(prompt)
    decoding, predicted, observed = head.decode(steps), head.predict(steps), _observed(head, steps)
    return {
        "prompt": prompt,
        "spins": dict(zip(spins.names, spins.values, strict=True)),
        "reply": [spins.names[token] for token in decoding.tokens[0]],
        "predicted": [{"token": spins.names[token], "n_star": count} for token, count in predicted],
        "observed": [{"token": spins.names[token], "count": count} for token, count in observed],
        "agrees": _agree(predicted, observed),
        "contexts": decoding.contexts,
        "levels": decoding.levels,
    }


def _matrices(head: Head, steps: int, seed: int, bar: Progress) -> dict[str, Any]:
    """The same prompt under random W_q and W_k: the count of tokens before the last tip."""
    random, size = np.random.default_rng(seed), head.prompt.shape[1]
    printed = Head(head.prompt, head.vocabulary).predict(steps)
    predicted, observed = [], []
    for _ in bar.track(range(MATRIX_DRAWS), description="Random matrices"):
        varied = Head(head.prompt, head.vocabulary, *near_identity((2,), size, MATRIX_SPREAD, random))
        predicted.append(varied.predict(steps))
        observed.append(_observed(varied, steps))
    return {
        "draws": MATRIX_DRAWS,
        "tipped": sum(len(runs) > 1 for runs in observed),
        "agree": sum(map(_agree, predicted, observed, strict=True)),
        "agree_ignoring_matrices": sum(_agree(printed, runs) for runs in observed),
        "predicted": [sum(count for _, count in runs[:-1]) for runs in predicted],
        "observed": [sum(count for _, count in runs[:-1]) for runs in observed],
    }


def _map(prompt: Floats, good: Floats, bad: Floats) -> dict[str, Any]:
    point = [prompt @ good, prompt @ bad]
    axis = np.linspace(-1, 3, 61) * max(good @ good, *np.abs(point))
    return {"axis": axis, "n_star": tipping_map(axis, axis[:, None], good, bad), "prompt": point}


def _tips(
    head: Head, bad: int, steps: int, temperature: float, remedy: list[Intervention], seed: int
) -> dict[str, Any]:
    tokens = head.decode(steps, temperature, RUNS if temperature else 1, remedy, seed).tokens
    tipped = np.logical_or.accumulate(tokens == bad, 1)
    good = (~tipped).sum(axis=1)
    return {"temperature": temperature, "tipped": tipped.mean(axis=0), "mean": good.mean(), "sd": good.std()}


def study_head(
    spins: Spins, prompt: str, steps: int, temperature: float, lift: float, seed: int, bar: Progress
) -> dict[str, Any]:
    """Everything about one prompt. The reply's last tip names the good and the bad spin."""
    require_within("The temperature", temperature, 0, MAX_TEMPERATURE)
    require_within("The lift", lift, 0, MAX_COMPONENT)
    head = spins.head(prompt)
    result = {
        "trace": trace(spins, prompt, steps),
        "matrices": _matrices(head, steps, seed, bar),
        "tip": None,
    }
    runs = _observed(head, steps)
    if len(runs) < 2:
        return result
    (good, _), (bad, _) = runs[-2:]
    remedies = {
        "none": [],
        "blind gap cooling": [blind_gap_cooling(lift)],
        "gap cooling": [gap_cooling(bad, lift)],
        "annealing": [annealing(bad)],
        "cooling and annealing": [gap_cooling(bad, lift), annealing(bad)],
    }
    return result | {
        "tip": {
            "good": spins.names[good],
            "bad": spins.names[bad],
            "map": _map(head.prompt.mean(axis=0), spins.values[good], spins.values[bad]),
            "broadening": [
                _tips(head, bad, steps, share * temperature, [], seed) for share in (0, 0.25, 1, 2)
            ],
            "lift": lift,
            "remedies": {
                name: [_tips(head, bad, steps, each, remedy, seed) for each in (0, temperature)]
                for name, remedy in bar.track(remedies.items(), description="Remedies")
            },
        }
    }


def paper_examples(steps: int) -> dict[str, dict[str, Any]]:
    """The paper's two longer prompts: ACCA, and ACCA with the C of Fig. 3a."""
    examples = {"ACCA": PAPER_SPINS, "ACCA, C as in Fig. 3a": PAPER_SPINS | {"C": FIG_3A_C}}
    return {label: trace(Spins.named(spins), "ACCA", steps) for label, spins in examples.items()}
