"""Where calibrations are kept on disk, and finding the one that belongs to a model."""

import hashlib
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from tipguard.basins.fingerprint import Fingerprint
from tipguard.basins.storage import Calibration, load_calibration
from tipguard.basins.words import DATA

VERSION = 1  # raise it with any change to the code that makes a cached calibration out of date


@cache
def _version() -> str:
    data = b"".join(path.read_bytes() for path in sorted(DATA.iterdir(), key=lambda path: path.name))
    return f"{VERSION}-{hashlib.sha256(data).hexdigest()[:8]}"


def calibration_folder(root: Path, model_type: str, size: int, vocabulary: int) -> Path:
    """Where the calibrations of this version and model shape are. The fingerprint picks among them."""
    kind = re.sub(r"\W", "_", model_type)
    return root / f"calibration-{_version()}" / f"{kind}-{size}x{vocabulary}"


def find_calibration(folder: Path, fingerprint: Fingerprint) -> tuple[Calibration, Path] | None:
    with suppress(OSError):
        for path in sorted(folder.glob("*.safetensors")):
            calibration = load_calibration(path)
            if calibration and calibration.fingerprint.matches(fingerprint):
                return calibration, path
    return None


def calibrations_shaped(root: Path, size: int, vocabulary: int) -> list[Calibration]:
    """Every calibration of this shape, for an engine that has its own names for the types of model."""
    folder = calibration_folder(root, "", size, vocabulary)
    paths = sorted(folder.parent.glob(f"*{folder.name}/*.safetensors"))
    return [calibration for path in paths if (calibration := load_calibration(path))]
