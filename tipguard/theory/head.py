"""The basic attention head of Johnson and Huo (arXiv:2508.01097)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tipguard.theory.spins import Floats, as_coupling, as_spins, require_within, softmax
from tipguard.theory.tipping import tipping_point

# Takes energy levels `(runs, tokens)` and temperatures `(runs, 1)`, and returns the ones to sample with.
type Intervention = Callable[[Floats, Floats], tuple[Floats, Floats]]
MAX_TEMPERATURE = 1_000_000


def context_vector(spins: ArrayLike) -> Floats:
    """The mean field N: the mean of `spins`, `(count, size)`, weighted by the last one's attention."""
    sequence = as_spins(spins, "spins")
    context: Floats = softmax(sequence @ sequence[-1]) @ sequence
    return context


def simulate_head(prompt: ArrayLike, vocabulary: ArrayLike, steps: int) -> list[int]:
    """Decode greedily, and return the index in `vocabulary` of each token. A tie goes to the first."""
    return [int(token) for token in Head(prompt, vocabulary).decode(steps).tokens[0]]


@dataclass(frozen=True)
class Decoding:
    """Each run's tokens, `(runs, steps)`, and the first run's context N and energy levels at each step."""

    tokens: NDArray[np.int64]
    contexts: Floats
    levels: Floats


class Head:
    """One attention head, its vocabulary and a prompt. `w_q` and `w_k` default to the identity."""

    def __init__(
        self,
        prompt: ArrayLike,
        vocabulary: ArrayLike,
        w_q: ArrayLike | None = None,
        w_k: ArrayLike | None = None,
    ) -> None:
        self.prompt = as_spins(prompt, "prompt")
        self.vocabulary = as_spins(vocabulary, "vocabulary", self.prompt.shape[1])
        self.w_q, self.w_k = w_q, w_k
        # The head knows no positions, so a reply is fully described by its counts and its last token.
        self._spins = np.vstack([self.vocabulary, self.prompt])
        self._keys = as_coupling(w_q, w_k, self.prompt.shape[1]) @ self._spins.T
        self._prompt_counts = np.repeat([0.0, 1.0], [len(self.vocabulary), len(self.prompt)])

    def _context(self, counts: Floats, last: ArrayLike) -> Floats:
        with np.errstate(divide="ignore"):
            attention = softmax(self._spins[np.asarray(last)] @ self._keys + np.log(counts))
        context: Floats = attention @ self._spins
        return context

    def energy_levels(self, context: Floats) -> Floats:
        """H = −S·N for every token. The lowest level is the greedy choice."""
        levels: Floats = -context @ self.vocabulary.T
        return levels

    def decode(
        self,
        steps: int,
        temperature: float = 0.0,
        runs: int = 1,
        interventions: Sequence[Intervention] = (),
        seed: int = 0,
    ) -> Decoding:
        """Generate `runs` replies at once, at the output temperature T′."""
        require_within("The temperature", temperature, 0, MAX_TEMPERATURE)
        random = np.random.default_rng(seed)
        counts, last = np.tile(self._prompt_counts, (runs, 1)), np.full(runs, -1)
        tokens, contexts = np.empty((runs, steps), np.int64), np.empty((steps, self.prompt.shape[1]))
        for step in range(steps):
            context = self._context(counts, last)
            levels, temperatures = self.energy_levels(context), np.full((runs, 1), float(temperature))
            for intervene in interventions:
                levels, temperatures = intervene(levels, temperatures)
            last = np.argmin(levels - temperatures * random.gumbel(size=levels.shape), axis=1)
            counts[np.arange(runs), last] += 1
            tokens[:, step], contexts[step] = last, context[0]
        return Decoding(tokens, contexts, self.energy_levels(contexts))

    def predict(self, steps: int) -> list[tuple[int, float]]:
        """Successive tips from Eq. 1 alone: each run of one token that starts within `steps`, and its n*.

        Each finished run joins the prompt, and the lowest level after it plays the next good token.
        """
        counts, last, prompt = self._prompt_counts.copy(), -1, self.prompt
        runs: list[tuple[int, float]] = []
        while (done := len(prompt) - len(self.prompt)) < steps:
            last = int(np.argmin(self.energy_levels(self._context(counts, last))))
            good = self.vocabulary[last]
            n_star = tipping_point(prompt, good, self.vocabulary, w_q=self.w_q, w_k=self.w_k)
            runs.append((last, n_star))
            length = int(min(n_star, steps - done))
            counts[last] += length
            prompt = np.vstack([prompt, np.tile(good, (length, 1))])
        return runs
