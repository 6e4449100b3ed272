"""Checks that turn a caller's numbers into spins."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tipguard.errors import TipGuardError

Floats = NDArray[np.float64]


def as_spins(values: ArrayLike, name: str, size: int | None = None) -> Floats:
    """One spin, or several, as a finite `(count, size)` array."""
    try:
        spins = np.atleast_2d(np.asarray(values, dtype=np.float64))
    except (TypeError, ValueError) as error:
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
