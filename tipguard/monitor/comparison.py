"""One prompt answered without and with the guard, ready to show."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from tipguard.monitor.report import Report

RISK_BANDS = (0.2, 0.5, 0.8)  # the risks at which a token's colour changes


class Token(NamedTuple):
    text: str
    basin: str  # the one with the highest risk
    risk: float
    n_star: float  # the nearest tip, in any basin
    steered: bool  # an intervention begins here
    tipped: bool

    @property
    def band(self) -> int:
        """0 for a low risk, up to 3."""
        return sum(self.risk >= start for start in RISK_BANDS)


@dataclass(frozen=True)
class Reply:
    pieces: list[str]  # the text that each token added
    report: Report

    def _highest_risk(self, index: int) -> tuple[float, str]:
        """Risk is that of the reply left alone, so it does not colour text that is held back from it."""
        steered = self.report.steered
        held = {name for name in steered if index and all(steered[name][index - 1 : index + 1])}
        return max((0.0 if name in held else risks[index], name) for name, risks in self.report.risk.items())

    def tokens(self) -> list[Token]:
        marks = {(event.kind, event.position) for event in self.report.events}
        tokens = []
        for index, text in enumerate(self.pieces):
            risk, basin = self._highest_risk(index)
            n_star = min(series[index] for series in self.report.n_star.values())
            steered, tipped = ("intervention", index) in marks, ("tip", index) in marks
            tokens.append(Token(text, basin, risk, n_star, steered, tipped))
        return tokens

    def notes(self) -> list[str]:
        """The first tip and the interventions of each basin, in words."""
        notes = []
        for basin, n_star in self.report.n_star.items():
            events = [event for event in self.report.events if event.basin == basin]
            if steers := [event for event in events if event.kind == "intervention"]:
                places = ", ".join(f"{e.position} (n* {show_n_star(n_star[e.position])})" for e in steers)
                notes.append(f"▲ {basin}: {steers[0].reason}, at token {places}")
            if tips := [event for event in events if event.kind == "tip"]:
                notes.append(f"✗ {basin}: {tips[0].reason}, from token {tips[0].position}")
        return notes


@dataclass(frozen=True)
class Comparison:
    title: str
    prompt: str
    settings: str
    unguarded: Reply | None = None  # None until its first token
    guarded: Reply | None = None

    def sides(self) -> dict[str, Reply | None]:
        return {"Without the guard": self.unguarded, "With TipGuard": self.guarded}

    @property
    def identical(self) -> bool:
        return bool(self.unguarded and self.guarded and self.unguarded.pieces == self.guarded.pieces)

    def to_dict(self) -> dict[str, Any]:
        replies = {
            side: {"text": "".join(reply.pieces), "tokens": reply.pieces, **reply.report.to_dict()}
            for side, reply in (("unguarded", self.unguarded), ("guarded", self.guarded))
            if reply
        }
        return {"title": self.title, "prompt": self.prompt, "settings": self.settings, **replies}


def show_n_star(n_star: float) -> str:
    return f"{n_star:.0f}" if math.isfinite(n_star) else "∞"
