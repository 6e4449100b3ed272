"""What a scan found in each reply, and a bounded record of the worst."""

import heapq
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from tipguard.monitor.report import Report
from tipguard.monitor.views.comparison import ShownReply, span_note

FORMAT = 1  # of a line of results
KEPT = 200  # replies, and unreadable rows, that the page and the summary can show
BEFORE_TIP, EXCERPT, PROMPT_END = 600, 2000, 400  # characters shown
GLIMPSE_BEFORE, GLIMPSE_AFTER = 35, 70  # characters around the worst place


@dataclass(frozen=True)
class TipPlace:
    basin: str
    token: int
    char: int  # where that token's text starts in the reply
    reason: str


@dataclass(frozen=True)
class Finding:
    """One reply's result. It holds none of the text."""

    line: int
    turn: int
    id: str | None
    flagged: bool
    risk: dict[str, float]  # that the reply has tipped
    tips: list[TipPlace]  # the first in each basin, in order
    tokens: int
    actions: dict[str, str]  # the policy's, for each basin whose threshold the risk reaches
    spans: list[dict[str, Any]]  # as in the event log, with no passage

    @property
    def basin(self) -> str:
        """The one with the highest risk, among those that flag the reply if any does."""
        return max(self.actions or self.risk, key=self.risk.__getitem__)

    @property
    def worst(self) -> float:
        return self.risk[self.basin]

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}


class ShownSpan(NamedTuple):
    text: str
    band: int  # of risk, as in `ShownToken`
    tips: str  # the basins that the reply enters here
    unsupported: bool


class Excerpt(NamedTuple):
    """A reply around its worst place."""

    finding: Finding
    prompt: str  # its end
    spans: list[ShownSpan]
    before: int  # characters left out
    after: int
    glimpse: str  # a few words from that place
    notes: list[str]  # on its spans


def _focus(finding: Finding, starts: Sequence[int], report: Report) -> int:
    """The character at which the reply tips, in its worst basin if it can, or else is most at risk."""
    if tips := [tip for tip in finding.tips if tip.basin == finding.basin] or finding.tips:
        return tips[0].char
    risks = report.risk[finding.basin]
    return starts[risks.index(max(risks))] if starts else 0


def _cut(text: str, start: int, end: int | None = None) -> str:
    """`text[start:end]`, with a mark if it leaves the beginning out."""
    return "…" + text[start:end] if start > 0 else text[:end]


def excerpt(finding: Finding, prompt: str, text: str, starts: Sequence[int], report: Report) -> Excerpt:
    """`starts` gives where in `text` each token begins."""
    focus = _focus(finding, starts, report)
    low = max(0, min(focus - BEFORE_TIP, len(text) - EXCERPT))
    high = min(len(text), low + EXCERPT)
    edges = [min(max(edge, low), high) for edge in (0, *starts[1:], len(text))]
    tokens = ShownReply([text[edges[at] : edges[at + 1]] for at in range(len(starts))], report, low).tokens()
    marked = [
        ShownSpan(
            token.text,
            token.band,
            ", ".join(tip.basin for tip in finding.tips if tip.token == at),
            token.unsupported,
        )
        for at, token in enumerate(tokens)
        if token.text or (token.tipped and low <= starts[at] < high)
    ]
    spans = [
        ShownSpan("".join(span.text for span in run), *looks)
        for looks, run in groupby(marked, lambda span: (span.band, span.tips, span.unsupported))
    ]
    glimpse = _cut(text, focus - GLIMPSE_BEFORE, focus + GLIMPSE_AFTER)
    notes = [
        span_note(text[one.start : one.end], one.passage) for one in report.spans if low <= one.start < high
    ]
    return Excerpt(
        finding, _cut(prompt, len(prompt) - PROMPT_END), spans, low, len(text) - high, glimpse, notes
    )


@dataclass
class Tally:
    """The totals of a scan so far. Its size does not depend on the file's."""

    file: str
    model: str
    thresholds: dict[str, float]  # by basin
    not_judged: list[str]
    silent: int  # assistant turns with no text, and conversations with no assistant turn
    replies: int = 0
    flagged: int = 0
    unreadable: int = 0
    by_basin: Counter[str] = field(default_factory=Counter)  # replies flagged
    problems: list[str] = field(default_factory=list)  # the first KEPT
    _worst: list[tuple[tuple[bool, float], int, Excerpt]] = field(default_factory=list)  # a heap

    def add(self, finding: Finding, show: Callable[[], Excerpt]) -> None:
        self.replies += 1
        self.flagged += finding.flagged
        self.by_basin.update({name: int(name in finding.actions) for name in finding.risk})
        rank = finding.flagged, finding.worst
        if len(self._worst) < KEPT:
            heapq.heappush(self._worst, (rank, -self.replies, show()))
        elif rank > self._worst[0][0]:
            heapq.heapreplace(self._worst, (rank, -self.replies, show()))

    def add_problem(self, problem: str) -> None:
        self.unreadable += 1
        if len(self.problems) < KEPT:
            self.problems.append(problem)

    def worst(self) -> list[Excerpt]:
        """Worst first."""
        return [one for *_, one in sorted(self._worst, reverse=True)]

    @property
    def threshold(self) -> float | None:
        """That of every basin, if they have the same."""
        return min(values) if len(values := set(self.thresholds.values())) == 1 else None

    def to_dict(self) -> dict[str, Any]:
        return {
            "file": self.file,
            "model": self.model,
            "threshold": self.threshold,
            "thresholds": self.thresholds,
            "replies": self.replies,
            "flagged": self.flagged,
            "flagged_by_basin": dict(self.by_basin),
            "not_judged": self.not_judged,
            "without_text": self.silent,
            "unreadable": self.unreadable,
        }
