"""Ridge regression, for every fit that has a closed form."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from tipguard.basins.base import Probe, Scaled

SHRINKAGE = 0.5  # added to the states' correlation matrix before whitening
SCARCITY_SHRINKAGE = 8.0  # more, times (dimensions / states)²: whitened by themselves, few states mislead


def solve(gram: Tensor, right: Tensor, penalty: float | Tensor) -> Tensor:
    """`(gram + penalty·I)⁻¹ right`."""
    weights: Tensor = torch.linalg.solve(gram + penalty * torch.eye(len(gram)), right)
    return weights


def ridge(features: Tensor, targets: Tensor, penalty: float | Tensor) -> Tensor:
    """The weights that minimise `|features·weights - targets|² + penalty·|weights|²`."""
    if len(features) < features.shape[1]:
        return features.T @ solve(features @ features.T, targets, penalty)
    return solve(features.T @ features, features.T @ targets, penalty)


def fit_probe(states: Tensor, targets: Tensor, shrinkage: float) -> Probe:
    """The probe that best gives `targets` from `states`, with `shrinkage` added to their correlations.

    Its direction is S_D - S_B, the difference between the centroids of bad and good states (each weighted
    by its target), in the centred and whitened space. Its length undoes the shrinking.
    """
    centre, scale = states.mean(0), states.std(0).nan_to_num().clamp(min=1e-6)
    scaled, centred = (states - centre) / scale, targets - targets.mean()
    direction = ridge(scaled, centred, shrinkage * len(states))
    fitted = scaled @ direction
    axis = direction / scale * (fitted @ centred) / (fitted @ fitted).clamp(min=1e-12)
    return Probe(axis.float(), (targets.mean() - centre @ axis).float())


def fit_scaled(
    texts: Sequence[Tensor], means: Sequence[Tensor], targets: Tensor, shrinkage: float = 1.0
) -> Scaled:
    """Fit on means of each text's states, `(length, size)`, whose weights are `(count, length)`."""
    every = torch.cat(list(texts))
    centre, scale = every.mean(0), every.std(0).clamp(min=1e-6)
    rows = [mean @ normalize((states - centre) / scale) for states, mean in zip(texts, means, strict=True)]
    return Scaled(centre, scale, fit_probe(torch.cat(rows), targets, shrinkage))


def whitener(states: Tensor, power: float = 1.0) -> Tensor:
    """The matrix that takes centred `states` to the spin space, where no direction dominates."""
    scale = states.std(0).clamp(min=1e-6)
    scaled = (states - states.mean(0)) / scale
    variances, directions = torch.linalg.eigh(scaled.T @ scaled / len(states))
    shrinkage = SHRINKAGE + SCARCITY_SHRINKAGE * (states.shape[1] / len(states)) ** 2
    matrix: Tensor = directions / scale[:, None] / (variances.clamp(min=0) + shrinkage) ** (power / 2)
    return matrix
