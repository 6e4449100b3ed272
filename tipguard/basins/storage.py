"""The two kinds of file, both safetensors: a model's calibration, and one fitted basin."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor

from tipguard.basins import BUILT_IN
from tipguard.basins.base import AnyBasin, Tensors
from tipguard.basins.fingerprint import Fingerprint
from tipguard.basins.fitted import Card, Fitted, Quality
from tipguard.errors import TipGuardError
from tipguard.files import write_atomically

BASIN_FORMAT = 1  # every release opens the files of all earlier ones
LARGEST_BASIN = 2**30  # bytes; 200,000 examples for a large model come to a tenth of this

Value = TypeVar("Value", bound=Tensors)


@dataclass(frozen=True)
class Calibration:
    fingerprint: Fingerprint
    basins: Mapping[str, AnyBasin]


def _flatten(value: Tensors, prefix: str) -> Iterator[tuple[str, Tensor]]:
    for field in fields(value):
        part, key = getattr(value, field.name), f"{prefix}.{field.name}"
        if isinstance(part, Tensors):
            yield from _flatten(part, key)
        elif isinstance(part, Tensor):
            yield key, part.cpu().contiguous().clone()


def _unflatten(kind: type[Value], tensors: Mapping[str, Tensor], prefix: str, **parts: Any) -> Value:
    for field in (field for field in fields(kind) if field.name not in parts):
        key, inner = f"{prefix}.{field.name}", field.type
        nested = isinstance(inner, type) and issubclass(inner, Tensors)
        parts[field.name] = _unflatten(inner, tensors, key) if nested else tensors[key]  # type: ignore[arg-type]
    return kind(**parts)


def _file_name(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16] + ".safetensors"


def save_calibration(calibration: Calibration, folder: Path) -> Path:
    """Write a file named by the hash of its content, so that it replaces no other and damage shows."""
    values = {"fingerprint": calibration.fingerprint, **calibration.basins}
    content = save(dict(item for name, value in values.items() for item in _flatten(value, name)))
    path = folder / _file_name(content)
    write_atomically(path, content)
    return path


def load_calibration(path: Path) -> Calibration | None:
    """The calibration in `path`, or `None` if the file is unreadable or damaged."""
    try:
        content = path.read_bytes()
        if _file_name(content) != path.name:
            return None
        tensors = load(content)
        basins = {name: _unflatten(kind, tensors, name) for name, kind in BUILT_IN.items()}
        return Calibration(_unflatten(Fingerprint, tensors, "fingerprint"), basins)
    except (OSError, SafetensorError, KeyError):
        return None


def _checksum(about: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(about, sort_keys=True).encode())
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode() + tensor.numpy().tobytes())
    return digest.hexdigest()


def save_basin(basin: Fitted, path: Path) -> None:
    tensors = dict([*_flatten(basin, "basin"), *_flatten(basin.fingerprint, "fingerprint")])
    about = {"name": basin.name, "model": basin.model, "quality": asdict(basin.quality)}
    header = {"format": BASIN_FORMAT, "about": about, "sha256": _checksum(about, tensors)}
    write_atomically(path, save(tensors, {"tipguard.basin": json.dumps(header)}))


def _read_basin(path: Path) -> Fitted:
    with path.open("rb") as stream:  # the library's own errors do not say why a file cannot be opened
        size = stream.seek(0, os.SEEK_END)
    with safe_open(path, "pt") as file:
        text = (file.metadata() or {}).get("tipguard.basin")
        if text is None or size > LARGEST_BASIN:
            raise TipGuardError(f"{path} is not a basin. Give a file from `tipguard fit` or `Basin.save`.")
        header = json.loads(text)
        if header["format"] > BASIN_FORMAT:
            raise TipGuardError(
                f"{path} has format {header['format']}, and this TipGuard reads up to {BASIN_FORMAT}. "
                "Upgrade TipGuard."
            )
        tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    about = header["about"]
    if _checksum(about, tensors) != header["sha256"]:
        raise ValueError("its checksum is wrong")
    fingerprint = _unflatten(Fingerprint, tensors, "fingerprint")
    card = Card(about["name"], about["model"], fingerprint, Quality(**about["quality"]))
    return _unflatten(Fitted, tensors, "basin", card=card)


def load_basin(path: str | os.PathLike[str]) -> Fitted:
    """The fitted basin in `path`. It is yet to be checked against a model."""
    try:
        return _read_basin(Path(path).expanduser())
    except OSError as error:
        raise TipGuardError(f"Cannot read the basin {path}: {error.strerror or error}.") from error
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise TipGuardError(
            f"{path} is damaged, or is not a basin ({error}). Restore it from a copy, or fit it again."
        ) from error
