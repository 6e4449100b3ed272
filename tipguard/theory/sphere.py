"""Exact von Mises–Fisher draws, for a whole batch of directions and concentrations at once."""

import numpy as np

from tipguard.theory.spins import Floats

# Gives a zero field a direction, which then has no effect. Its square does not underflow.
NUDGE = 1e-100


def dot(first: Floats, second: Floats) -> Floats:
    """Dot products along the last axis."""
    products: Floats = np.einsum("...i,...i->...", first, second)
    return products


def unit(vectors: Floats) -> Floats:
    """Vectors scaled to length 1 along the last axis."""
    return vectors / np.sqrt(dot(vectors, vectors))[..., None]


def _versines(concentration: Floats, size: int, random: np.random.Generator) -> Floats:
    """1 − cos of each draw's angle to its mean direction, by the rejection method of Wood (1994)."""
    half = (size - 1) / 2
    b = half / (concentration + np.hypot(concentration, half))
    versines, pending = np.empty(len(b)), np.arange(len(b))
    while len(b):
        z = random.beta(half, half, len(b))
        denominator = 1 - z + b * z
        versines[pending] = 2 * b * z / denominator
        # Wood's log acceptance, simplified so that nothing large cancels at a high concentration.
        ratio = (1 + b) / (2 * denominator)
        rejected = ratio - 1 - np.log(ratio) > random.exponential(1 / (size - 1), len(b))
        pending, b = pending[rejected], b[rejected]
    return versines


def von_mises_fisher(fields: Floats, random: np.random.Generator) -> Floats:
    """For each field h in `(..., size)`, a unit vector x with density proportional to exp(h·x)."""
    size = fields.shape[-1]
    flat = fields.reshape(-1, size) + NUDGE
    concentration = np.sqrt(dot(flat, flat))
    mean = flat / concentration[:, None]
    versine = _versines(concentration, size, random)
    tangent = random.standard_normal(flat.shape)
    tangent -= dot(tangent, mean)[:, None] * mean
    tangent *= np.sqrt(versine * (2 - versine) / dot(tangent, tangent))[:, None]
    tangent += (1 - versine)[:, None] * mean
    return tangent.reshape(fields.shape)
