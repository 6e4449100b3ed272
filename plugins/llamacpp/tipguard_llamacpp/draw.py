"""Drawing from steered logits, so that a seeded reply changes only where the guard objects to its token.

llama.cpp draws one number and walks the cumulative distribution, so lowering any token can change the draw
among all the others. Rejection sampling avoids that: draw from the plain logits, keep the token with the
share of its weight that steering left it, and otherwise draw again from the steered ones.
A token that was ruled out has no weight left, so it is never kept.
"""

import ctypes
import math
from random import Random
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from tipguard.errors import TipGuardError

type Logits = NDArray[np.float32]


class Draw:
    """Serves one reply, whose sampler divides by `temperature`. With 0, it is asked once for each token."""

    def __init__(self, vocabulary: int, temperature: float, seed: int) -> None:
        self._tokens = np.empty(vocabulary, np.dtype(llama_cpp.llama_token_data))
        self._ids, self._temperature = np.arange(vocabulary, dtype=np.int32), temperature
        self._chance = Random(None if seed % 2**32 == llama_cpp.LLAMA_DEFAULT_SEED else seed)

    def _propose(self, sampler: Any, logits: Logits) -> int | None:
        """The sampler's draw, if a grammar left it any. Its penalties and grammar do not hear of it."""
        self._tokens["id"], self._tokens["logit"] = self._ids, logits
        data = self._tokens.ctypes.data_as(llama_cpp.llama_token_data_p)
        array = llama_cpp.llama_token_data_array(data, len(logits), -1, False)
        llama_cpp.llama_sampler_apply(sampler, ctypes.byref(array))
        chosen = array.data[array.selected]
        return int(chosen.id) if chosen.logit > -math.inf else None

    def _keeps(self, token: int, plain: Logits, steered: Logits) -> bool:
        with np.errstate(invalid="ignore"):  # a token that the model masks has no change
            change = steered - plain
            return self._chance.random() < math.exp(
                (change[token] - np.fmax.reduce(change)) / self._temperature
            )

    def __call__(self, sampler: Any, plain: Logits, steered: Logits) -> int:
        token = self._propose(sampler, plain) if self._temperature else None
        if token is None or not self._keeps(token, plain, steered):
            token = self._propose(sampler, steered)
        if token is None or steered[token] == -math.inf:
            raise TipGuardError(
                "The reply was ended: its grammar or logits processor allows no token that the policy allows."
            )
        llama_cpp.llama_sampler_accept(sampler, token)
        return token
