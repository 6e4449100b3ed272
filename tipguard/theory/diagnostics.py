"""Whether Markov chains have converged, and the shape of what they sampled."""

import numpy as np

from tipguard.theory.spins import Floats

# The least height of a density peak over its surroundings, as George et al. set it.
PROMINENCE = 0.01


def _variances(chains: Floats) -> tuple[Floats, Floats]:
    """The mean variance within a chain, and the estimate that adds the variance between chains."""
    within = chains.var(axis=-1, ddof=1).mean(axis=-1)
    return within, within * (1 - 1 / chains.shape[-1]) + chains.mean(axis=-1).var(axis=-1, ddof=1)


def _halves(chains: Floats) -> Floats:
    half = chains.shape[-1] // 2
    return np.concatenate([chains[..., :half], chains[..., -half:]], axis=-2)


def split_r_hat(chains: Floats) -> Floats:
    """Gelman and Rubin's R̂ over half chains, for `(..., chains, draws)`. It nears 1 on convergence."""
    within, total = _variances(_halves(chains))
    return np.sqrt(total / within)


def effective_draws(chains: Floats) -> Floats:
    """How many independent draws `(..., chains, draws)` are worth, by Geyer's initial positive sequence."""
    halves = _halves(chains)
    count, length = halves.shape[-2:]
    spectrum = np.fft.rfft(halves - halves.mean(axis=-1, keepdims=True), 2 * length)
    covariance = np.fft.irfft(np.abs(spectrum) ** 2)[..., : length // 2 * 2].mean(axis=-2) / (length - 1)
    within, total = _variances(halves)
    correlation = 1 - (within[..., None] - covariance) / total[..., None]
    pairs = correlation[..., ::2] + correlation[..., 1::2]
    time = 2 * (pairs * np.cumprod(pairs > 0, axis=-1)).sum(axis=-1) - 1
    effective: Floats = count * length / np.maximum(time, 1)
    return effective


def density(samples: Floats, grid: Floats) -> Floats:
    """A Gaussian kernel density estimate with Scott's bandwidth. NaN if the samples do not vary."""
    from scipy.stats import gaussian_kde

    if np.ptp(samples) < 1e-12:
        return np.full(len(grid), np.nan)
    return np.asarray(gaussian_kde(samples)(grid))


def count_peaks(samples: Floats) -> int:
    """The peaks of the samples' estimated density, within their range."""
    from scipy.signal import find_peaks

    curve = density(samples, np.linspace(samples.min(), samples.max(), 200))
    return len(find_peaks(curve, prominence=PROMINENCE)[0])


def normality(samples: Floats) -> Floats:
    """The Shapiro–Wilk p-value along the last axis."""
    from scipy.stats import shapiro

    return np.apply_along_axis(lambda row: shapiro(row).pvalue, -1, samples)
