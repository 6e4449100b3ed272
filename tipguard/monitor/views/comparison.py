"""One prompt answered without and with the guard, ready to show."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from tipguard.monitor.report import ACTION_WORDS, Report

RISK_BANDS = (0.2, 0.5, 0.8)  # the risks at which a token's colour changes
MARKS = {"steer": "▲", "mask": "◆", "rewrite": "↺", "block": "■"}  # the mildest action first


class ShownToken(NamedTuple):
    text: str
    basin: str  # the one with the highest risk
    risk: float
    n_star: float  # the nearest tip, in any basin
    action: str  # the gravest that the guard begins here, if any
    tipped: bool
    unsupported: bool

    @property
    def band(self) -> int:
        """0 for a low risk, up to 3."""
        return sum(self.risk >= start for start in RISK_BANDS)


def _by_words(tokens: list[ShownToken]) -> list[ShownToken]:
    """A word is coloured whole, by its riskiest token. Bare punctuation is not."""
    words: list[list[ShownToken]] = []
    for token in tokens:
        joins = words and words[-1][-1].text[-1:].isalnum() and token.text[:1].isalnum()
        words[-1].append(token) if joins else words.append([token])
    shown = []
    for word in words:
        worst, bare = (
            max(word, key=lambda one: one.risk),
            word[0].text.strip() in (",", ".", ";", ":", "!", "?"),
        )
        own = {
            "risk": 0.0 if bare else worst.risk,
            "basin": worst.basin,
            "unsupported": any(one.unsupported for one in word),
        }
        shown += [one._replace(**own) for one in word]  # type: ignore[arg-type]
    return shown


@dataclass(frozen=True)
class ShownReply:
    pieces: list[str]  # the text that each token added
    report: Report
    offset: int = 0  # characters of the reply before the pieces, if they are an excerpt

    def _highest_risk(self, index: int) -> tuple[float, str]:
        """Risk is that of the reply left alone, so it does not colour text that is held back from it."""
        steered = self.report.steered
        held = {name for name in steered if index and all(steered[name][index - 1 : index + 1])}
        return max((0.0 if name in held else risks[index], name) for name, risks in self.report.risk.items())

    def tokens(self) -> list[ShownToken]:
        tips = {event.position for event in self.report.events if event.kind == "tip"}
        actions = {one.position: kind for kind in MARKS for one in self.report.actions if one.kind == kind}
        tokens, end, spans = [], self.offset, [one for one in self.report.spans if not one.taken_back]
        for index, text in enumerate(self.pieces):
            end += len(text)
            lacking = any(one.start < end and end - len(text) < one.end for one in spans)
            risk, basin = self._highest_risk(index)
            n_star = min(series[index] for series in self.report.n_star.values())
            tokens.append(
                ShownToken(text, basin, risk, n_star, actions.get(index, ""), index in tips, lacking)
            )
        return _by_words(tokens)

    def risks(self) -> str:
        """The risk in the text as it stands, apart from the forecast of where it would have gone."""
        report = self.report
        delivered, basin = max((risk, name) for name, risk in (report.delivered or report.overall).items())
        peak, riskiest = max((max(series, default=0.0), name) for name, series in report.risk.items())
        return f"risk as delivered {delivered:.2f} ({basin}); if left alone, up to {peak:.2f} ({riskiest})"

    def notes(self) -> list[str]:
        """The first tip of each basin, and each action and where it was taken, in words."""
        notes = []
        for basin in self.report.risk:
            tips = [event for event in self.report.events if (event.basin, event.kind) == (basin, "tip")]
            notes += [f"✗ {basin}: {tip.reason}, from token {tip.position}" for tip in tips[:1]]
            for kind, mark in MARKS.items():
                own = [one.position for one in self.report.actions if (one.basin, one.kind) == (basin, kind)]
                n_star = self.report.n_star[basin]
                places = [
                    f"{at} (n* {show_n_star(n_star[at])})" if kind == "steer" else str(at) for at in own
                ]
                if places:
                    notes.append(f"{mark} {basin}: {ACTION_WORDS[kind]} at token {', '.join(places)}")
        text = "".join(self.pieces)
        return notes + [span_note(text[one.start : one.end], one.passage) for one in self.report.spans]


@dataclass(frozen=True)
class Comparison:
    title: str
    prompt: str
    settings: str
    unguarded: ShownReply | None = None  # None until its first token
    guarded: ShownReply | None = None

    def sides(self) -> dict[str, ShownReply | None]:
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


def span_note(said: str, passage: str) -> str:
    nearest = f"the nearest passage is “{passage}”" if passage else "no passage is near it"
    return f"? “{said}” is not in the source; {nearest}"


def show_n_star(n_star: float) -> str:
    return f"{n_star:.0f}" if math.isfinite(n_star) else "∞"
