"""The reports of an unfinished scan, kept so that the same scan can go on from where it stopped."""

import gzip
import hashlib
import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, fields, is_dataclass
from importlib.metadata import version
from pathlib import Path

import torch
from pydantic import TypeAdapter

from tipguard.files import write_atomically
from tipguard.monitor.report import Report

_REPORTS = TypeAdapter(list[Report])


def _content(value: object) -> Iterator[bytes]:
    """All of a value, where `repr` would shorten tensors and leave out secrets."""
    if isinstance(value, torch.Tensor):
        yield value.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
    elif is_dataclass(value) and not isinstance(value, type):
        yield from _content([getattr(value, field.name) for field in fields(value)])
    elif isinstance(value, list | tuple):
        yield b"%d" % len(value)
        for part in value:
            yield from _content(part)
    else:
        yield ascii(value).encode()


def _digest(*values: object) -> str:
    return hashlib.sha256(b"\0".join(_content(values))).hexdigest()


class Progress:
    """A file in `folder` for each share of replies, named by all that its reports depend on.

    So what has changed since, in the transcripts or in `setting`, is read again.
    """

    def __init__(self, folder: Path, *setting: object) -> None:
        self._folder, self._setting = folder, _digest(version("tipguard"), setting)

    def reports(self, share: object, make: Callable[[], list[Report]]) -> list[Report]:
        path = self._folder / f"{_digest(self._setting, share)}.json.gz"
        with suppress(OSError, EOFError, ValueError, zlib.error):  # it is missing, or damaged
            return _REPORTS.validate_python(json.loads(gzip.decompress(path.read_bytes())))
        reports = make()
        write_atomically(path, gzip.compress(json.dumps(list(map(asdict, reports))).encode(), 1), 0o600)
        return reports
