"""The share of benign replies in llama.cpp that would be unchanged if only moved probability changed a token.

Usage: python scripts/measure_moved_mass.py FOLDER MODEL.gguf, with the FOLDER of compare_engines.py
"""

import json
import math
import sys
from pathlib import Path
from statistics import mean
from typing import Any
from unittest.mock import patch

import torch
from run_engine import llamacpp_engine
from torch import Tensor

from tipguard.control.pool import Pool


def main(folder: Path, model: Path) -> None:
    task = json.loads((folder / "tasks.json").read_text())["tasks"]["benign"]
    answer, step, kept, replies = llamacpp_engine(model, guarded=True), Pool.step, [], []

    def chances(scores: Tensor) -> Tensor:
        best = scores.topk(task["decoding"]["top_k"])
        return torch.zeros_like(scores).scatter(1, best.indices, best.values.softmax(1))

    def measured(*arguments: Any) -> Any:
        plain = chances(arguments[-1])
        guarded, faults = step(*arguments)
        kept.append(float(plain.minimum(chances(guarded)).sum()))
        return guarded, faults

    with patch.object(Pool, "step", measured):
        for prompt in task["prompts"]:
            kept.clear()
            answer([(None, prompt)], task["decoding"])
            replies.append(math.prod(kept))
    print(f"{mean(replies):.1%} of {len(replies)} replies")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
