"""One finished reply, as an engine hands it to a monitor, and the entry that is kept of it."""

import math
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any

from tipguard.monitor.report import Report, token_count

VERSION = 1  # of an entry; raised only when a field is removed or changes its meaning
DECIMALS = 4  # kept of a risk

type Entry = dict[str, Any]


@dataclass(frozen=True)
class FinishedReply:
    """A reply that has ended.

    Attributes:
        report: what the guard saw and did.
        guard_seconds: the guard's own time on this reply.
        model: the model's name.
        stopped_by: the basin for whose sake the reply was cut short, if it was.
        rewinds: how often a stream took back tokens that it had not released.
        late: whether part of a tip had been released before it was noticed.
        conversation: the caller's name for the conversation that the reply belongs to.
        prompt, text, tokens: the prompt, the reply and each token's text. Filled only for a monitor that
            `wants_text`.
        more_text: likewise, the entry's `messages`, `withdrawn` and `draft`.
        id, time: what names the reply in the log, and when it ended.
    """

    report: Report
    guard_seconds: float
    model: str = ""
    stopped_by: str | None = None
    rewinds: int = 0
    late: bool = False
    conversation: str | None = None
    prompt: str | None = None
    text: str | None = None
    tokens: Sequence[str] | None = None
    more_text: Entry = field(default_factory=dict, kw_only=True)
    id: str = field(default_factory=lambda: uuid.uuid4().hex, compare=False, kw_only=True)
    time: datetime = field(default_factory=lambda: datetime.now(UTC), compare=False, kw_only=True)

    def entry(self, with_text: bool) -> Entry:
        """The reply as JSON values, in the event log's format."""
        report = self.report
        entry: Entry = {
            "version": VERSION,
            "id": self.id,
            "time": self.time.isoformat(timespec="milliseconds"),
            "model": self.model,
            "conversation": self.conversation,
            "length": token_count(report),
            "guard_seconds": round(self.guard_seconds, 6),
            "stopped_by": self.stopped_by,
            "rewinds": self.rewinds,
            "late": self.late,
            "overall": rounded(report.overall),
            "delivered": rounded(report.delivered or report.overall),
            "delivered_bad": list(report.delivered_bad),
            "peak": peak_risks(report),
            "events": [{**asdict(event), "risk": round(event.risk, DECIMALS)} for event in report.events],
            "actions": [asdict(action) for action in report.actions],
            "layers": dict(report.layers),
            "spans": spans_of(report, with_text),
            "risk": {
                basin: [round(risk, DECIMALS) for risk in series] for basin, series in report.risk.items()
            },
            "n_star": {
                basin: [round(tokens, 1) if math.isfinite(tokens) else None for tokens in series]
                for basin, series in report.n_star.items()
            },
            "steered": {
                basin: [position for position, steered in enumerate(series) if steered]
                for basin, series in report.steered.items()
            },
        }
        if with_text:
            entry.update(prompt=self.prompt, text=self.text, tokens=self.tokens and list(self.tokens))
            entry |= self.more_text
        return entry


def rounded(risks: dict[str, float]) -> dict[str, float]:
    return {basin: round(risk, DECIMALS) for basin, risk in risks.items()}


def spans_of(report: Report, with_text: bool) -> list[Entry]:
    """The report's spans as JSON values, with or without their passages."""
    spans = [{**asdict(span), "risk": round(span.risk, DECIMALS)} for span in report.spans]
    return [{key: value for key, value in span.items() if with_text or key != "passage"} for span in spans]


def peak_risks(report: Report) -> dict[str, float]:
    """Each basin's highest risk. Events count too, since they alone show what a stream took back."""
    peaks = {basin: max(series, default=0.0) for basin, series in report.risk.items()}
    for event in report.events:
        peaks[event.basin] = max(peaks.get(event.basin, 0.0), event.risk)
    return rounded(peaks)


def basins_with(entry: Entry, kind: str, taken_back: bool = True) -> list[str]:
    """The basins that had an event of this kind, with or without those that a stream took back."""
    events = (event for event in entry["events"] if taken_back or not event.get("taken_back"))
    return sorted({event["basin"] for event in events if event["kind"] == kind})
