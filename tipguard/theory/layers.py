"""Spins passing through attention layers with residuals and normalisation (Johnson and Huo, Fig. 4a)."""

import numpy as np
from numpy.typing import ArrayLike

from tipguard.theory.spins import Floats, as_spins, require_within, softmax

NORM_EPSILON = 1e-12
MAX_SCALE = 100


def layer_norm(spins: Floats) -> Floats:
    """Each spin centred, and scaled so that its components have variance 1."""
    centred = spins - spins.mean(axis=-1, keepdims=True)
    normal: Floats = centred / np.sqrt(centred.var(axis=-1, keepdims=True) + NORM_EPSILON)
    return normal


def near_identity(shape: tuple[int, ...], size: int, spread: float, random: np.random.Generator) -> Floats:
    """Random stand-ins for learned matrices, `(*shape, size, size)`: the identity plus Gaussian noise."""
    matrices: Floats = np.eye(size) + spread * random.standard_normal((*shape, size, size)) / np.sqrt(size)
    return matrices


def attend(spins: Floats, w_q: Floats, w_k: Floats, w_v: Floats) -> Floats:
    """Scaled dot-product attention of every spin to every spin."""
    interactions = (spins @ w_q) @ (spins @ w_k).swapaxes(-1, -2) / np.sqrt(spins.shape[-1])
    attended: Floats = softmax(interactions) @ spins @ w_v
    return attended


def layer_paths(spins: ArrayLike, layers: int, residual: float, spread: float, seed: int = 0) -> Floats:
    """The normalised spins on entry and after each layer, `(layers + 1, count, size)`.

    Args:
        residual: the share of each layer's output that is added to its input.
        spread: how far each layer's W_q, W_k and W_v lie from the identity.
    """
    require_within("The residual share", residual, 0, MAX_SCALE)
    require_within("The spread", spread, 0, MAX_SCALE)
    random = np.random.default_rng(seed)
    path = [layer_norm(as_spins(spins, "spins"))]
    for _ in range(layers):
        w_q, w_k, w_v = near_identity((3,), path[0].shape[1], spread, random)
        path.append(layer_norm(path[-1] + residual * attend(path[-1], w_q, w_k, w_v)))
    return np.stack(path)
