"""Where calibrated basins are kept on disk: one folder for each basin, version and shape of model."""

import hashlib
import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

from tipguard import basins
from tipguard.basins.base import ActionName, AnyBasin
from tipguard.basins.fitted.basin import Fitted
from tipguard.errors import TipGuardError
from tipguard.model.fingerprint import Fingerprint
from tipguard.store.files import load_basin, load_calibration, save_basin, save_calibration

VERSION = 2  # raise it when code outside a basin's own files makes its calibration out of date


class ExampleFile(NamedTuple):
    """A basin that is to be fitted from a file of examples."""

    name: str
    path: Path
    digest: str  # of the file's content
    action: ActionName = Fitted.action

    @classmethod
    def at(cls, name: str, path: Path) -> Self:
        try:
            with path.open("rb") as file:
                return cls(name, path.absolute(), hashlib.file_digest(file, "sha256").hexdigest())
        except OSError as error:
            raise TipGuardError(f"Cannot read {path}: {error.strerror}.") from error


type Recipe = type[AnyBasin] | ExampleFile  # what is made once for each model
type Source = Recipe | AnyBasin


class Calibration(NamedTuple):
    fingerprint: Fingerprint
    basin: AnyBasin
    path: Path | None = None  # unless it is in memory only


@cache
def _code_of(kind: type[AnyBasin]) -> bytes:
    """A digest of the basin's module, or of its folder if it has one of its own."""
    module = Path(inspect.getfile(kind))
    own = [module] if module.parent.samefile(basins.__path__[0]) else sorted(module.parent.glob("*.*"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in own)).digest()


def folder_of(recipe: Recipe, root: Path, size: int, vocabulary: int) -> Path | None:
    """Where a recipe's basins for models of this shape are. A class from outside the package has no place."""
    if isinstance(recipe, ExampleFile):
        content = _code_of(Fitted) + recipe.digest.encode()
    elif recipe in basins.BUILT_IN.values():
        content = _code_of(recipe)
    else:
        return None
    version = f"{VERSION}-{hashlib.sha256(content).hexdigest()[:12]}"
    return root / "calibrations" / f"{size}x{vocabulary}" / f"{recipe.name}-{version}"


def stored(recipe: Recipe, folder: Path | None) -> Iterator[Calibration]:
    """The sound calibrations in a recipe's folder. Their fingerprints tell the models apart."""
    for path in sorted(folder.glob("*.safetensors")) if folder else ():
        with suppress(TipGuardError):  # a damaged one is made again
            if isinstance(recipe, ExampleFile):
                basin = load_basin(path)
                yield Calibration(basin.fingerprint, basin, path)
            else:
                yield Calibration(*load_calibration(path, recipe), path)


def store(calibration: Calibration, folder: Path) -> Calibration:
    """Write the calibration, under a name that is its model's alone."""
    fingerprint, basin, _ = calibration
    path = folder / f"{hashlib.sha256(fingerprint.states.numpy().tobytes()).hexdigest()[:16]}.safetensors"
    if isinstance(basin, Fitted):
        save_basin(basin, path)
    else:
        save_calibration(fingerprint, basin, path)
    return calibration._replace(path=path)
