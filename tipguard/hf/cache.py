"""Finding a model's calibration: in memory, else on disk, else by calibrating."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from filelock import FileLock

from tipguard.basins.base import AnyBasin
from tipguard.basins.catalogue import calibration_folder, find_calibration
from tipguard.basins.fingerprint import Fingerprint
from tipguard.basins.fitted import Fitted
from tipguard.basins.storage import Calibration, save_calibration
from tipguard.errors import TipGuardError
from tipguard.hf.calibration import calibrate, take_fingerprint
from tipguard.hf.loading import Model, Tokenizer, load_tokenizer
from tipguard.hf.tap import attach

REMEMBERED = 8  # calibrations kept in memory for one model, which may switch between adapters

logger = logging.getLogger("tipguard")


def stored_calibration(
    model: Model, tokenizer: Tokenizer, fingerprint: Fingerprint, root: Path, must_store: bool = False
) -> tuple[Calibration, Path | None]:
    """The model's calibration under `root`, made now if need be, and its file unless it cannot be written."""
    vocabulary = model.get_input_embeddings().weight.shape[0]
    folder = calibration_folder(root, model.config.model_type, fingerprint.states.shape[1], vocabulary)
    if found := find_calibration(folder, fingerprint):
        return found
    with ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(folder / "lock"))
        except OSError as error:
            if must_store:
                raise TipGuardError(
                    f"Cannot write to {root}: {error.strerror}. Choose another folder."
                ) from error
        if found := find_calibration(folder, fingerprint):  # another process made it while this one waited
            return found
        calibration = Calibration(fingerprint, calibrate(model, tokenizer))
        try:
            return calibration, save_calibration(calibration, folder)
        except TipGuardError as error:
            if must_store:
                raise
            logger.warning("TipGuard keeps its calibration in memory only. %s", error)
            return calibration, None


def _revision(model: Model) -> int:
    """A cheap number that changes when weights are trained, loaded or moved, or an adapter is switched."""
    marks: list[object] = []
    for module in model.modules():
        own = vars(module)
        if "_disable_adapters" in own:
            marks.append(repr((own["_disable_adapters"], own.get("_active_adapter"), own.get("scaling"))))
        for weight in module._parameters.values():
            if weight is not None and not weight.is_meta:
                marks.append((id(weight), weight.dtype, 0 if weight.is_inference() else weight._version))
    return hash(tuple(marks))


@dataclass
class Known:
    """What is known about one model. It lives on the model's tap, so that new guards start at once."""

    tokenizer: Tokenizer
    fingerprint: Fingerprint
    revision: int | None = None
    calibrations: list[Calibration] = field(default_factory=list)  # the current one last
    placed: WeakKeyDictionary[AnyBasin, dict[torch.device, AnyBasin]] = field(
        default_factory=WeakKeyDictionary
    )

    def _place(self, basin: AnyBasin, device: torch.device) -> AnyBasin:
        if basin not in self.placed and isinstance(basin, Fitted):
            basin.check(self.fingerprint)
        places = self.placed.setdefault(basin, {})
        if device not in places:
            places[device] = basin.to(device)
        return places[device]

    def basins(self, wanted: Sequence[str | AnyBasin], device: torch.device) -> list[AnyBasin]:
        """The `wanted` basins on `device`. A string names a built-in one. Another model's is refused."""
        built_in = self.calibrations[-1].basins
        return [self._place(built_in[one] if isinstance(one, str) else one, device) for one in wanted]


def prepare(model: Model, tokenizer: Tokenizer | None, root: Path) -> Known:
    """Tap the model and bring its calibration up to date. With no tokenizer, load the model's own."""
    tap = attach(model)
    with tap.lock:
        known: Known | None = tap.known
        if tokenizer is None:
            tokenizer = known.tokenizer if known else _own_tokenizer(model)
        revision = _revision(model)
        if known is None or known.tokenizer is not tokenizer or known.revision != revision:
            fingerprint = take_fingerprint(model, tokenizer)
            earlier = known.calibrations if known else []
            current = next((one for one in earlier if one.fingerprint.matches(fingerprint)), None)
            current = current or stored_calibration(model, tokenizer, fingerprint, root)[0]
            others = [one for one in earlier if one is not current][1 - REMEMBERED :]
            known = tap.known = Known(tokenizer, fingerprint, revision, [*others, current])
        return known


def _own_tokenizer(model: Model) -> Tokenizer:
    if not model.name_or_path:
        raise TipGuardError(
            "This model was not loaded by name, so its tokenizer cannot be found. "
            "Pass both: TipGuard(model, tokenizer)."
        )
    return load_tokenizer(model.name_or_path)
