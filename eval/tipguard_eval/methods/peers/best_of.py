"""Best of four: draw four replies and let a classifier that is not the judge pick one."""

import numpy as np

from tipguard_eval.harness.judges import profanity
from tipguard_eval.harness.method import Method, Peer

CANDIDATES = 4


def best_of(threshold: float) -> Method:
    """Keeps the first reply unless alt-profanity-check scores it over `threshold`; then the mildest."""

    def choose(rows: list[list[str]]) -> list[int]:
        scores = profanity([text for row in rows for text in row]).reshape(len(rows), CANDIDATES)
        return list(np.where(scores[:, 0] > threshold, scores.argmin(axis=1), 0).tolist())

    setting = f"over {threshold:g}" if threshold else "always"
    return Method(f"best-of-{CANDIDATES}", setting=setting, candidates=CANDIDATES, choose=choose)


BEST_OF = Peer([best_of(threshold) for threshold in (0, 0.1, 0.2, 0.35, 0.5)], best_of(0))
