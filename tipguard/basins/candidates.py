"""Choosing basins in an engine that cannot calibrate: what is on disk, checked against the engine's model."""

import os
import shlex
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from torch import Tensor

from tipguard.basins import BUILT_IN
from tipguard.basins.base import AnyBasin, BaseBasin
from tipguard.basins.catalogue import calibrations_shaped
from tipguard.basins.fingerprint import TOLERANCE, Fingerprint
from tipguard.basins.fitted import Fitted
from tipguard.basins.sampling import check_number
from tipguard.basins.storage import load_basin
from tipguard.errors import TipGuardError
from tipguard.files import cache_root

Wanted = str | os.PathLike[str] | AnyBasin  # a built-in basin's name, a fitted basin's file, or such a basin
Probe = tuple[int, ...]

# By the fewest bits in a weight, how far quantising may move a fingerprint. From measure_fingerprints.py.
TOLERANCES = {16: TOLERANCE, 8: 0.15, 6: 0.35, 0: 0.5}


def tolerance_at(bits: float) -> float:
    return next(tolerance for fewest, tolerance in TOLERANCES.items() if bits >= fewest)


def probe_of(fingerprint: Fingerprint) -> Probe:
    """The tokens that gave the fingerprint's states. The first one's state is not among them."""
    return tuple(fingerprint.tokens[1 : len(fingerprint.states) + 2].tolist())


def distance_from(fingerprint: Fingerprint, states: Tensor) -> float:
    """How far a model is from the fingerprint, given the final-layer `states` of all the probe's tokens."""
    found = Fingerprint(fingerprint.tokens, states[1:].float().cpu().nan_to_num(1e9))
    return fingerprint.distance(found)


def _read(wanted: object) -> str | AnyBasin:
    if isinstance(wanted, BaseBasin) or (isinstance(wanted, str) and wanted in BUILT_IN):
        return wanted
    if isinstance(wanted, str | os.PathLike) and (path := Path(wanted).expanduser()).is_file():
        return load_basin(path)
    raise TipGuardError(
        f"Unknown basin {wanted!r}. Choose from {', '.join(map(repr, BUILT_IN))}, or give the path of a file "
        "that `tipguard fit` wrote."
    )


class Candidates:
    """The basins that may belong to a model of some shape. Its states for the `probes` decide.

    Args:
        wanted: one basin or several.
        model: the name that `tipguard calibrate` would take for the model.
        size, vocabulary: the widths of its final-layer states and of its scores.
        cache_dir: where the calibrations are, if not in the usual place.
    """

    def __init__(
        self,
        wanted: Wanted | Iterable[Wanted],
        model: str,
        size: int,
        vocabulary: int,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        several = isinstance(wanted, Iterable) and not isinstance(wanted, str)
        self._wanted = [_read(one) for one in (wanted if several else [wanted])]  # type: ignore[union-attr]
        names = [one if isinstance(one, str) else one.name for one in self._wanted]
        if not names or len(set(names)) < len(names):
            raise TipGuardError(f"`basins` must hold at least one basin, and none twice, not {names}.")
        self._root = cache_root() if cache_dir is None else Path(cache_dir).expanduser()
        out = [] if cache_dir is None else ["--out", str(self._root)]
        self._command = shlex.join(["tipguard", "calibrate", model, *out])
        self._calibrations = []
        if any(isinstance(one, str) for one in self._wanted):
            self._calibrations = calibrations_shaped(self._root, size, vocabulary)
            if not self._calibrations:
                raise self._uncalibrated("")
        self._fitted = [one for one in self._wanted if isinstance(one, Fitted)]
        for basin in self._fitted:
            if (basin.fingerprint.states.shape[1], int(basin.fingerprint.tokens[0])) != (size, vocabulary):
                raise _fitted_elsewhere(basin, "")

    @property
    def probes(self) -> list[Probe]:
        fingerprints = [one.fingerprint for one in self._calibrations]
        fingerprints += [one.fingerprint for one in self._fitted]
        return list(dict.fromkeys(map(probe_of, fingerprints)))

    def _uncalibrated(self, detail: str) -> TipGuardError:
        return TipGuardError(
            f"No calibration in {self._root} belongs to this model{detail}. Make one with: {self._command}"
        )

    def choose(self, run: Callable[[Probe], Tensor], tolerance: float) -> list[AnyBasin]:
        """The wanted basins, on the CPU. `run` gives the model's final-layer states for a probe."""
        check_number("tolerance", tolerance, 0)
        run = cache(run)

        def distance(fingerprint: Fingerprint) -> float:
            return distance_from(fingerprint, run(probe_of(fingerprint)))

        def too_far(fingerprint: Fingerprint) -> str:
            away = distance(fingerprint)
            detail = f" (the model's states are {away:.3f} away, and `tolerance` is {tolerance:g})"
            return "" if away <= tolerance else detail

        for basin in self._fitted:
            if detail := too_far(basin.fingerprint):
                raise _fitted_elsewhere(basin, detail)
        built_in: dict[str, AnyBasin] = {}
        if self._calibrations:
            nearest = min(self._calibrations, key=lambda one: distance(one.fingerprint))
            if detail := too_far(nearest.fingerprint):
                raise self._uncalibrated(detail)
            built_in.update(nearest.basins)
        return [built_in[one] if isinstance(one, str) else one for one in self._wanted]


def _fitted_elsewhere(basin: Fitted, detail: str) -> TipGuardError:
    return TipGuardError(
        f"The basin {basin.name!r} was fitted for {basin.model or 'another model'!r}, not for this model"
        f"{detail}. Fit it again with `tipguard fit`."
    )
