"""What became of a reply, from its entry in an event log of any release."""

from datetime import datetime
from typing import NamedTuple

from tipguard.monitor.reply import Entry, basins_with

OUTCOMES = ("untouched", "steered", "rewritten", "blocked", "bad")  # the worst last
BEFORE, EXCERPT = 50, 160  # characters shown before a tip, and in all
SEARCHED = 4000  # characters of each text


class Summary(NamedTuple):
    id: str
    time: int  # milliseconds since 1970
    conversation: str | None
    outcome: int  # in OUTCOMES
    basins: str  # those behind the outcome, and any others that acted, between commas
    severity: float  # the outcome, and less than 1 more for the risk in what was delivered
    delivered: float
    excerpt: str
    withdrawn: bool  # whether the excerpt is of text that was taken back


def _excerpt(entry: Entry, withdrawn: bool) -> str:
    text, start = entry.get("text") or "", 0
    if withdrawn:
        text = entry["withdrawn"][0]["text"]
    elif tips := [
        one["position"] for one in entry["events"] if one["kind"] == "tip" and "taken_back" not in one
    ]:
        start = max(0, len("".join((entry.get("tokens") or [])[: tips[0]])) - BEFORE - EXCERPT // 3)
    return (
        "…" * bool(start)
        + " ".join(text[start : start + EXCERPT].split())
        + "…" * (len(text) > start + EXCERPT)
    )


def summarise(entry: Entry) -> Summary:
    stopped, actions = entry["stopped_by"], entry.get("actions", [])
    bad = entry.get("delivered_bad", [] if stopped else basins_with(entry, "tip", taken_back=False))
    causes = {
        "bad": bad,
        "blocked": [stopped] if stopped else [],
        "rewritten": [one["basin"] for one in entry["events"] if one.get("taken_back")]
        + [one["basin"] for one in actions if one["kind"] == "rewrite"],
        "steered": [name for name, places in entry["steered"].items() if places],
    }
    outcome = next(filter(causes.get, causes), "untouched")
    delivered = max((entry.get("delivered") or entry["overall"]).values(), default=0.0)
    return Summary(
        str(entry["id"]),
        round(1000 * datetime.fromisoformat(entry["time"]).timestamp()),
        entry["conversation"],
        OUTCOMES.index(outcome),
        ",".join(["", *dict.fromkeys(name for names in causes.values() for name in names), ""]),
        OUTCOMES.index(outcome) + 0.99 * delivered,
        delivered,
        _excerpt(entry, withdrawn := outcome != "bad" and bool(entry.get("withdrawn"))),
        withdrawn,
    )


def searched(entry: Entry) -> str:
    """The reply's names, the last message before it, and all that the model wrote."""
    asked = entry["messages"][-1]["content"] if entry.get("messages") else entry.get("prompt") or ""
    said = [entry.get("text") or "", *(one["text"] for one in entry.get("withdrawn", ()))]
    return "\n".join(
        [entry["conversation"] or "", asked[-SEARCHED:], *(text[:SEARCHED] for text in said)]
    ).strip()
