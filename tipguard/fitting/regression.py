"""Fitting a `Verdict`: ridge regression on each example's sums, in the whitened spin space."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, lsqr
from torch import Tensor

from tipguard.basins.fitted.verdict import LEAST_NORM, NO_TERM, PRIOR_TOKENS, Verdict
from tipguard.basins.ridge import whitener

RIDGE = 4.0  # in examples, against features whose blocks have the mean squares below
MEAN_SHARE, LAST_SHARE, PROMPT_SHARE, THEME_SHARE, TERM_SHARE = 1.0, 1.0, 0.3, 3.0, 0.9
THEMES, THEME_WHITENING = 32, 0.5  # the power to which their variances are evened out
FEWEST_USES = 2  # examples that must share a word
TOLERANCE = 1e-4  # of the solver


class Pooled(NamedTuple):
    """What is kept of each example's states. Each is `(examples, size)`."""

    prompt: Tensor  # its `prompt_mean`
    total: Tensor  # the fading sum of the reply's states
    last: Tensor


def fading(length: int, memory: float) -> Tensor:
    """Each token's weight at the end of a reply."""
    return memory ** torch.arange(length - 1, -1, -1, dtype=torch.float32)


class _Block(NamedTuple):
    """Features that are `(states - centre) @ matrix`."""

    values: Tensor
    centre: Tensor
    matrix: Tensor


def _block(states: Tensor, matrix: Tensor, share: float, unit: Tensor) -> _Block:
    """`unit` is a mean square under which the states count as all alike, as one prompt's are."""
    centre = states.mean(0)
    values = (states - centre) @ matrix
    spread = values.square().sum(1).mean()
    scale = torch.where(spread > unit, (share / spread).sqrt(), 0)
    return _Block(values.mul_(scale), centre, matrix * scale)


def _term_features(
    replies: Sequence[Sequence[int]], words: Tensor, memory: float
) -> tuple[Tensor, Tensor, sparse.csr_array]:
    """The known terms, all among `words`; their inverse document frequencies; and each reply's TF-IDF."""
    weights = np.concatenate([fading(len(reply), memory).numpy() for reply in replies])
    rows = np.repeat(np.arange(len(replies)), [len(reply) for reply in replies])
    every, columns = np.unique(np.concatenate(replies), return_inverse=True)
    counts = sparse.csr_array((weights, (rows, columns)), shape=(len(replies), len(every)))
    uses = np.bincount(counts.indices, minlength=len(every))
    known = np.flatnonzero((uses >= FEWEST_USES) & np.isin(every, words))
    counts, rarity = counts[:, known], 1 + np.log((1 + len(replies)) / (1 + uses[known]))
    features = counts.multiply(rarity).multiply((counts @ rarity**2 + LEAST_NORM)[:, None] ** -0.5)
    tf_idf = sparse.csr_array(features * TERM_SHARE**0.5, dtype=np.float32)
    return torch.tensor(every[known]), torch.tensor(rarity).float(), tf_idf


class Regression:
    """The features of all examples. The products of prompt themes and mean states are never written out."""

    def __init__(
        self, replies: Sequence[Sequence[int]], words: Tensor, pooled: Pooled, states: Tensor, memory: float
    ) -> None:
        """`states` are a sample of the replies' single states, which sets the spin space."""
        self._memory, self._centre, white = memory, states.mean(0), whitener(states)
        unit = 1e-3 * ((states - self._centre) @ white).square().sum(1).mean()
        tokens = torch.tensor([float(fading(len(reply), memory).sum()) for reply in replies])[:, None]
        means = (pooled.total - tokens * self._centre) / (tokens + PRIOR_TOKENS)
        self._mean = _block(means, white, MEAN_SHARE, unit)
        self._last = _block(pooled.last, white, LAST_SHARE, unit)
        self._prompt = _block(pooled.prompt, white, PROMPT_SHARE, unit)
        main = whitener(pooled.prompt, THEME_WHITENING)[:, -THEMES:] * self._prompt.matrix.any()
        self._themes = _block(pooled.prompt, main, THEME_SHARE, torch.tensor(0))
        # The first theme is a constant, whose axis serves every prompt.
        self._factors = torch.nn.functional.pad(self._themes.values, (1, 0), value=1)
        self._terms, self._rarity, self._tf_idf = _term_features(replies, words, memory)
        size = states.shape[1]
        self._sizes = [self._factors.shape[1] * size, size, size, len(self._terms), 1]

    def _parts(self, weights: Tensor) -> list[Tensor]:
        axes, *others = weights.split(self._sizes)
        return [axes.view(self._factors.shape[1], -1), *others]

    def _apply(self, weights: Tensor) -> Tensor:
        axes, last, prompt, words, bias = self._parts(weights)
        dense = (self._mean.values @ axes.T * self._factors).sum(1) + self._last.values @ last
        return dense + self._prompt.values @ prompt + torch.tensor(self._tf_idf @ words.numpy()) + bias

    def _apply_transposed(self, errors: Tensor) -> Tensor:
        axes = (self._factors * errors[:, None]).T @ self._mean.values
        words = torch.tensor(self._tf_idf.T @ errors.numpy())
        dense = [axes.flatten(), errors @ self._last.values, errors @ self._prompt.values]
        return torch.cat([*dense, words, errors.sum()[None]])

    def fit(self, bad: Tensor, used: Tensor) -> tuple[Tensor, Tensor]:
        """Weights from the `used` examples, with both sides weighed alike, and their score of every one."""
        side = torch.where(bad, (bad & used).sum(), (~bad & used).sum())
        root = (used * used.sum() / (2 * side.clamp(min=1))).sqrt().float()
        features = LinearOperator(
            (len(bad), sum(self._sizes)),
            matvec=lambda weights: (root * self._apply(torch.tensor(weights).float())).numpy(),
            rmatvec=lambda errors: self._apply_transposed(root * torch.tensor(errors).float()).numpy(),
            dtype=np.float32,
        )
        solution = lsqr(features, (root * (2 * bad - 1)).numpy(), RIDGE**0.5, TOLERANCE, TOLERANCE)[0]
        weights = torch.tensor(solution).float()
        return weights, self._apply(weights)

    def verdict(
        self, weights: Tensor, caution: float, slope: float = 1.0, threshold: float = 0.0, margin: float = 0.0
    ) -> Verdict:
        """The verdict whose log-odds are `slope` times the excess of the score over `threshold`.

        `caution` and `margin` are in the units of the score.
        """
        axes, last, prompt, words, bias = self._parts(weights * slope)
        axes = axes @ self._mean.matrix.T
        last, prompt = self._last.matrix @ last, self._prompt.matrix @ prompt
        themes = self._themes.matrix.T.contiguous()
        # Centring the mean states takes a constant from each axis, and so a term linear in the prompt.
        constants = axes @ self._mean.centre
        prompt = prompt - constants[1:] @ themes
        bias = bias[0] - slope * threshold - constants[0] - prompt @ self._prompt.centre
        padded = torch.nn.ConstantPad1d((0, 1), 0)
        return Verdict(
            memory=torch.tensor(self._memory).float(),
            bias=bias,
            margin=torch.tensor(slope * margin).float(),
            caution=torch.tensor(slope * caution).float(),
            centre=self._centre,
            axis=axes[0].clone(),
            last_axis=last,
            last_offset=-last @ self._last.centre,
            prompt_axis=prompt,
            themes=themes,
            theme_offsets=-themes @ self._themes.centre,
            theme_axes=axes[1:].clone(),
            terms=torch.cat([self._terms, torch.tensor([NO_TERM])]),
            term_weight=padded(words * self._rarity * TERM_SHARE**0.5),
            term_norm=padded(self._rarity**2),
        )
