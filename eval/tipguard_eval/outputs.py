"""A command's results as strict JSON and as files in its `--out` folder."""

import dataclasses
import io
import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tipguard.errors import TipGuardError
from tipguard.files import refuse_existing, write_atomically

FIGURE_DPI = 110


def plain(value: Any) -> Any:
    """`value` in JSON's own types. Arrays become lists, dataclasses objects, and NaN and infinity None."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value


def to_json(value: Any) -> str:
    """JSON that any parser accepts: NaN and infinity are written as null."""
    return json.dumps(plain(value), indent=2, allow_nan=False)


class Outputs:
    """The files that a command will write. Make it before the long work, so that a bad path fails at once.

    With no folder, nothing is checked and nothing is written.

        outputs = Outputs(out, ["result.json", "result.png"], force)
        outputs.write("result.json", result)
        outputs.write("result.png", figure)
    """

    def __init__(self, folder: Path | None, names: Iterable[str], force: bool = False) -> None:
        self.folder, self.force = folder, force
        self.paths = {name: folder / name for name in names} if folder else {}
        if folder is None:
            return
        nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise TipGuardError(
                f"Cannot write in {folder}: {nearest} is not a writable folder. Change --out."
            )
        if not force:
            refuse_existing(*self.paths.values())

    def write(self, name: str, content: Any) -> None:
        """Write text or bytes as they are, a matplotlib figure as its suffix says, and the rest as JSON."""
        if self.folder is None:
            return
        path = self.paths[name]
        if hasattr(content, "savefig"):
            image = io.BytesIO()
            content.savefig(image, format=path.suffix[1:], dpi=FIGURE_DPI)
            content = image.getvalue()
        elif not isinstance(content, str | bytes):
            content = to_json(content) + "\n"
        if not self.force:
            refuse_existing(path)
        write_atomically(path, content)
