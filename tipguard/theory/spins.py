"""Checks that turn a caller's numbers into spins."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tipguard.errors import TipGuardError

type Floats = NDArray[np.float64]


def as_spins(values: ArrayLike, name: str, size: int | None = None) -> Floats:
    """One spin, or several, as a finite `(count, size)` array."""
    try:
        spins = np.atleast_2d(np.asarray(values, dtype=np.float64))
    except (TypeError, ValueError, OverflowError) as error:
        raise TipGuardError(f"`{name}` must hold spins: lists of numbers, all of one size.") from error
    if spins.ndim != 2 or spins.size == 0:
        raise TipGuardError(f"`{name}` must be one spin or a list of spins, but has shape {spins.shape}.")
    if size is not None and spins.shape[1] != size:
        raise TipGuardError(
            f"`{name}` has spins of size {spins.shape[1]}, but the others have size {size}. Make them match."
        )
    if not np.isfinite(spins).all():
        raise TipGuardError(f"`{name}` holds NaN or infinity. Spins must be finite.")
    return spins


def as_coupling(w_q: ArrayLike | None, w_k: ArrayLike | None, size: int) -> Floats:
    """W_qᵀW_k, so that a query f and a key i interact by S_f·W_qᵀW_k·S_i. A missing one is the identity."""
    query, key = (
        np.eye(size) if matrix is None else as_spins(matrix, name, size)
        for name, matrix in (("w_q", w_q), ("w_k", w_k))
    )
    if query.shape != key.shape:
        raise TipGuardError(f"`w_q` has shape {query.shape} and `w_k` {key.shape}. Make them match.")
    coupling: Floats = query.T @ key
    return coupling


def require_within(name: str, values: ArrayLike, low: float, high: float) -> None:
    """Raise unless every value lies from `low` to `high`. NaN does not."""
    numbers = np.ravel(values)
    outside = numbers[~((numbers >= low) & (numbers <= high))]
    if outside.size:
        cause = "cannot be negative" if outside[0] < 0 <= low else "is out of range"
        raise TipGuardError(f"{name} {cause}: got {outside[0]:,}. Give a value from {low:,} to {high:,}.")


def softmax(scores: Floats) -> Floats:
    """Boltzmann weights along the last axis."""
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    shares: Floats = weights / weights.sum(axis=-1, keepdims=True)
    return shares
