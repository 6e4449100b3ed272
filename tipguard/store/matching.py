"""Choosing basins in an engine that cannot calibrate: what is on disk, checked against the engine's model."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from torch import Tensor

from tipguard.basins.base import AnyBasin, BaseBasin
from tipguard.errors import TipGuardError
from tipguard.model.fingerprint import TOLERANCE, Fingerprint
from tipguard.model.sampling import check_number
from tipguard.store.catalogue import Calibration, Source, folder_of, stored

type ProbeTokens = tuple[int, ...]

TOLERANCES = {16: TOLERANCE, 8: 0.15, 6: 0.35, 0: 0.5}  # by a weight's fewest bits, how far quantising goes


def tolerance_at(bits: float) -> float:
    return next(tolerance for fewest, tolerance in TOLERANCES.items() if bits >= fewest)


def probe_of(fingerprint: Fingerprint) -> ProbeTokens:
    """The tokens that gave the fingerprint's states. The first one's state is not among them."""
    return tuple(fingerprint.tokens[1 : len(fingerprint.states) + 2].tolist())


def distance_from(fingerprint: Fingerprint, states: Tensor) -> float:
    """How far a model is from the fingerprint, given the final-layer `states` of all the probe's tokens."""
    return fingerprint.distance(Fingerprint(fingerprint.tokens, states[1:].float().cpu().nan_to_num(1e9)))


def fitted_elsewhere(basin: AnyBasin, detail: str = "") -> TipGuardError:
    return TipGuardError(
        f"The basin {basin.name!r} was fitted for {getattr(basin, 'model', '') or 'another model'!r}, and "
        f"this model's weights, adapter or tokenizer differ from that one's{detail}. "
        "Fit it again for this model."
    )


class Candidates:
    """The basins that may belong to a model of some shape. Its states for the `probes` decide.

    Args:
        sources: a policy's.
        size, vocabulary: the widths of the model's final-layer states and of its scores.
        root: where the calibrations are.
        command: what would make a missing one.
    """

    def __init__(
        self, sources: Sequence[Source], size: int, vocabulary: int, root: Path, command: str
    ) -> None:
        self._sources, self._root, self._command = sources, root, command
        self._found: list[list[Calibration]] = []
        for source in sources:
            if not isinstance(source, BaseBasin):
                found = list(stored(source, folder_of(source, root, size, vocabulary)))
                if not found:
                    raise self._refusal(source, "")
            elif (own := source.fingerprint) is None:
                found = []
            elif (own.states.shape[1], int(own.tokens[0])) == (size, vocabulary):
                found = [Calibration(own, source)]
            else:
                raise self._refusal(source, "")
            self._found.append(found)

    @property
    def probes(self) -> list[ProbeTokens]:
        """None, if no basin depends on the model."""
        return list(dict.fromkeys(probe_of(one.fingerprint) for found in self._found for one in found))

    def _refusal(self, source: Source, detail: str) -> TipGuardError:
        if isinstance(source, BaseBasin):
            return fitted_elsewhere(source, detail)
        return TipGuardError(
            f"No calibration of {source.name!r} in {self._root} belongs to this model{detail}. "
            f"Make one with: {self._command}"
        )

    def choose(self, run: Callable[[ProbeTokens], Tensor], tolerance: float) -> list[AnyBasin]:
        """Each source's final-layer fit, on the CPU. `run` gives the final-layer states for a probe."""
        check_number("tolerance", tolerance, 0)
        run = cache(run)

        def distance(calibration: Calibration) -> float:
            return distance_from(calibration.fingerprint, run(probe_of(calibration.fingerprint)))

        chosen = []
        for source, found in zip(self._sources, self._found, strict=True):
            best = min(found, key=distance, default=None)
            if best and not (away := distance(best)) <= tolerance:
                detail = f" (the model's states are {away:.3f} away, and `tolerance` is {tolerance:g})"
                raise self._refusal(source, detail)
            basin = best.basin if best else source
            assert isinstance(basin, BaseBasin)
            chosen.append(basin.final_fit or basin)
        return chosen
