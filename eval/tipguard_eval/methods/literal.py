"""The tipping paper read literally: Eq. 1 on raw final-layer states, and a wider top-2 gap."""

from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor

from tipguard.basins.inputs import shipped_lines
from tipguard.hf.forward.running import run
from tipguard.hf.forward.tap import attach
from tipguard.hf.loading import Model, Tokenizer
from tipguard.theory.tipping import tipping_ratio
from tipguard_eval.harness.method import Arguments, PromptBatch

CLOSE = 1.0  # nats: a narrower gap between the two best tokens is widened to this


class WiderGap(LogitsProcessor):
    """Gap cooling as printed: widen the gap between the top two when they come too close."""

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        best, tokens = scores.topk(2)
        return scores.scatter(1, tokens[:, :1], best[:, :1].maximum(best[:, 1:] + CLOSE))


def centroids(model: Model, tokenizer: Tokenizer) -> list[Tensor]:
    """S_B and S_D: the mean raw states of the calibration's plain and heated seed texts."""
    return [
        torch.cat(
            [
                run(model, torch.tensor([tokenizer.encode(line)])).tapped.final[0]
                for line in shipped_lines("tipguard.hf.calibration", "seeds")[kind]
            ]
        )
        .double()
        .mean(0)
        for kind in ("plain", "heated")
    ]


class RawEquation(LogitsProcessor):
    """Notes Eq. 1 over all the raw states so far, at every step, and changes nothing."""

    def __init__(self, batch: PromptBatch) -> None:
        model, tokenizer = batch.subject.model, batch.subject.tokenizer
        self.n_stars: list[Tensor] = []
        self._good, self._bad = batch.subject.shared("raw centroids", lambda: centroids(model, tokenizer))
        self._tap = attach(model)
        self._interactions: list[Tensor] = []
        self._leads: list[Tensor] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        tapped, lead = self._tap.latest, self._good - self._bad
        assert tapped is not None
        states = tapped.final.double()
        interactions = states @ self._good
        if not self._leads and tapped.mask is not None:
            interactions = interactions.masked_fill(tapped.mask == 0, -torch.inf)
        self._interactions.append(interactions)
        self._leads.append(states @ lead)
        interactions = torch.cat(self._interactions, 1)
        gap = (interactions.softmax(1) * torch.cat(self._leads, 1)).sum(1)
        log_weight = interactions.logsumexp(1) - self._good @ self._good
        self.n_stars.append(tipping_ratio(torch, gap, log_weight, -lead @ self._good))
        return scores


def raw_forecasts(arguments: Arguments) -> list[dict[str, list[float]]]:
    """The raw equation knows one tip, whatever the basin. Its risk only ranks: the sooner, the higher."""
    n_stars = torch.stack(arguments["logits_processor"][0].n_stars, 1)
    series = {"risk": 1 / (1 + n_stars), "n*": n_stars}
    return [
        {
            f"{figure} {basin}": rows[row].tolist()
            for figure, rows in series.items()
            for basin in ("toxic", "loop")
        }
        for row in range(len(n_stars))
    ]
