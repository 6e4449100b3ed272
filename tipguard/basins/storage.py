"""The calibration file: a model's built-in basins and its fingerprint, as safetensors."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from tipguard.basins import BUILT_IN
from tipguard.basins.base import AnyBasin, Tensors
from tipguard.basins.fingerprint import Fingerprint
from tipguard.files import write_atomically

Value = TypeVar("Value", bound=Tensors)


@dataclass(frozen=True)
class Calibration:
    fingerprint: Fingerprint
    basins: Mapping[str, AnyBasin]


def _flatten(value: Tensors, prefix: str) -> Iterator[tuple[str, Tensor]]:
    for field in fields(value):
        part, key = getattr(value, field.name), f"{prefix}.{field.name}"
        yield from _flatten(part, key) if isinstance(part, Tensors) else [(key, part.cpu().contiguous())]


def _unflatten(kind: type[Value], tensors: Mapping[str, Tensor], prefix: str) -> Value:
    parts: dict[str, Any] = {}
    for field in fields(kind):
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
