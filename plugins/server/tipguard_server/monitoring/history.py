"""The latest entries of the monitor, kept for the dashboard."""

import json
import secrets
import threading
from collections import deque

from tipguard.monitor.reply import Entry, basins_with

KEPT = 500  # replies


def _summary(entry: Entry, number: int) -> Entry:
    return {
        **{key: entry[key] for key in ("id", "time", "conversation", "length", "stopped_by", "rewinds")},
        "number": number,
        "peak": entry["peak"],
        "tipped": basins_with(entry, "tip", taken_back=False),
        "actions": sorted({action["kind"] for action in entry["actions"]}),
    }


class History:
    """A sink. Whole entries are kept as JSON, which is far smaller than their lists of floats."""

    def __init__(self) -> None:
        self.run = secrets.token_hex(4)  # lets an open page notice that the server was restarted
        self._kept: deque[tuple[Entry, str]] = deque(maxlen=KEPT)
        self._count, self._lock = 0, threading.Lock()

    def __call__(self, entry: Entry) -> None:
        whole = json.dumps(entry, separators=(",", ":"))
        with self._lock:
            self._count += 1
            self._kept.append((_summary(entry, self._count), whole))

    def after(self, number: int) -> list[Entry]:
        """Summaries of the replies that followed that one, oldest first."""
        with self._lock:
            return [summary for summary, _ in self._kept if summary["number"] > number]

    def find(self, reply_id: str) -> str | None:
        with self._lock:
            return next((whole for summary, whole in self._kept if summary["id"] == reply_id), None)
