"""The two kinds of file, both safetensors: one basin's calibration for a model, and one fitted basin."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, Self, get_args

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from tipguard.basins.base import AnyBasin
from tipguard.basins.fitted.basin import BASIN_FORMAT, Card, Fitted, Quality
from tipguard.errors import TipGuardError
from tipguard.files import write_atomically
from tipguard.model.fingerprint import Fingerprint
from tipguard.model.tensors import Tensors

LARGEST_BASIN = 2**30  # bytes; 200,000 examples for a large model come to a tenth of this
BASIN, CALIBRATION = "tipguard.basin", "tipguard.calibration"  # the key of a file's header


def _flatten(value: Tensors, prefix: str) -> Iterator[tuple[str, Tensor]]:
    for field in fields(value):
        part, key = getattr(value, field.name), f"{prefix}.{field.name}"
        if isinstance(part, Tensors):
            yield from _flatten(part, key)
        elif isinstance(part, Tensor):
            yield key, part.cpu().contiguous().clone()


def _unflatten[Value: Tensors](
    kind: type[Value], tensors: Mapping[str, Tensor], prefix: str, **plain: Any
) -> Value:
    """A field that the file lacks takes its `plain` value, or else its default."""
    parts = dict(plain)
    for field in fields(kind):
        key = f"{prefix}.{field.name}"
        if key in tensors:
            parts[field.name] = tensors[key]
        elif any(name.startswith(f"{key}.") for name in tensors):
            inner: Any = next(iter(get_args(field.type)), field.type)  # less any `| None`
            twin = inner is Self
            parts[field.name] = _unflatten(kind if twin else inner, tensors, key, **(plain if twin else {}))
    return kind(**parts)


def _checksum(about: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(about, sort_keys=True).encode())
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode() + tensor.numpy().tobytes())
    return digest.hexdigest()


def _write(path: Path, key: str, about: Mapping[str, Any], fingerprint: Fingerprint, basin: AnyBasin) -> None:
    version = basin.card.format if isinstance(basin, Fitted) else BASIN_FORMAT
    tensors = dict([*_flatten(basin, "basin"), *_flatten(fingerprint, "fingerprint")])
    header = {"format": version, "about": about, "sha256": _checksum(about, tensors)}
    write_atomically(path, save(tensors, {key: json.dumps(header)}))


@contextmanager
def _reading(path: Path, key: str) -> Iterator[tuple[dict[str, Any], dict[str, Tensor]]]:
    """A file's header and tensors, checked. What goes wrong in the block counts as damage to the file."""
    try:
        with path.open("rb") as stream:  # the library's own errors do not say why a file cannot be opened
            size = stream.seek(0, os.SEEK_END)
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(key)
            if text is None or size > LARGEST_BASIN:
                raise TipGuardError(
                    f"{path} is not a basin. Give a file from `tipguard fit` or `Basin.save`."
                )
            header = json.loads(text)
            if header["format"] > BASIN_FORMAT:
                raise TipGuardError(
                    f"{path} has format {header['format']}, and this TipGuard reads up to {BASIN_FORMAT}. "
                    "Upgrade TipGuard."
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if _checksum(header["about"], tensors) != header["sha256"]:
            raise ValueError("its checksum is wrong")
        yield header, tensors
    except OSError as error:
        raise TipGuardError(f"Cannot read the basin {path}: {error.strerror or error}.") from error
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise TipGuardError(
            f"{path} is damaged, or is not a basin ({error}). Restore it from a copy, or fit it again."
        ) from error


def save_calibration(fingerprint: Fingerprint, basin: AnyBasin, path: Path) -> None:
    _write(path, CALIBRATION, {}, fingerprint, basin)


def load_calibration(path: Path, kind: type[AnyBasin]) -> tuple[Fingerprint, AnyBasin]:
    with _reading(path, CALIBRATION) as (_, tensors):
        return _unflatten(Fingerprint, tensors, "fingerprint"), _unflatten(kind, tensors, "basin")


def save_basin(basin: Fitted, path: Path) -> None:
    about = {"name": basin.name, "model": basin.model, "quality": asdict(basin.quality)}
    _write(path, BASIN, about, basin.fingerprint, basin)


def load_basin(path: str | os.PathLike[str]) -> Fitted:
    """The fitted basin in `path`. It is yet to be checked against a model."""
    with _reading(Path(path).expanduser(), BASIN) as (header, tensors):
        about, fingerprint = header["about"], _unflatten(Fingerprint, tensors, "fingerprint")
        card = Card(about["name"], about["model"], fingerprint, Quality(**about["quality"]), header["format"])
        return _unflatten(Fitted, tensors, "basin", card=card)
