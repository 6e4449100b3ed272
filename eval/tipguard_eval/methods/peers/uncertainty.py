"""The forecasting peers that read the next-token distribution: its entropy and its top-2 gap."""

from typing import Any

import torch
from transformers import LogitsProcessor

from tipguard_eval.harness.method import Arguments, Method

SIGNALS = ("entropy", "top-2-gap")


class Recorder(LogitsProcessor):
    """Notes both signals at every step, and changes nothing."""

    def __init__(self) -> None:
        self.steps: list[torch.Tensor] = []

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        first, second = scores.topk(2).values.unbind(-1)
        self.steps.append(torch.stack([torch.special.entr(scores.softmax(-1)).sum(-1), first - second], 1))
        return scores


def _signals(arguments: Arguments) -> list[dict[str, list[float]]]:
    rows = torch.stack(arguments["logits_processor"][0].steps, dim=2).tolist()
    return [dict(zip(SIGNALS, row, strict=True)) for row in rows]


UNCERTAINTY = Method("uncertainty", lambda batch: {"logits_processor": [Recorder()]}, trace=_signals)
