"""The largest cluster of tokens in each layer of a real model (Fig. 4c of arXiv:2508.01097)."""

from typing import Any

import numpy as np

from tipguard.errors import TipGuardError
from tipguard.theory.clusters import giant_cluster, largest_cluster
from tipguard.theory.sphere import NUDGE, unit
from tipguard.theory.spins import Floats
from tipguard_eval.harness.subject import Subject
from tipguard_eval.papers.tipping.states import layer_states

MAX_TOKENS = 512
# Two tokens are linked when their cosine exceeds a threshold. The paper gives none.
THRESHOLDS = (0.5, 0.7, 0.9)


def _curves(states: Floats) -> list[dict[str, Any]]:
    count, directions = states.shape[1], unit(states + NUDGE)
    cosines = np.triu(directions @ directions.swapaxes(1, 2), 1)
    curves = []
    for threshold in THRESHOLDS:
        links = [np.argwhere(layer > threshold) for layer in cosines]
        curves.append(
            {
                "threshold": threshold,
                "measured": [largest_cluster(count, layer) for layer in links],
                "predicted": [
                    giant_cluster(np.ones(1), np.array([[2 * len(layer) / count]])) for layer in links
                ],
            }
        )
    return curves


def study_model_layers(subject: Subject, text: str) -> dict[str, Any]:
    """G(L) for the first tokens of `text`, beside one-species Eq. 2 given the same number of links.

    States share a large common part, which makes any two look close, so they are also measured centred.
    """
    ids = subject.tokenizer.encode(text, truncation=True, max_length=MAX_TOKENS)
    if len(ids) < 10:
        raise TipGuardError(f"The text has {len(ids)} tokens, too few to form clusters. Give 10 or more.")
    # The first token's state is many times longer than the others in most models, and would set the mean.
    states = layer_states(subject, ids)[:, 1:]
    return {
        "model": subject.name,
        "tokens": states.shape[1],
        "raw": _curves(states),
        "centred": _curves(states - states.mean(axis=1, keepdims=True)),
    }
