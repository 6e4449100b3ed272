"""Event logs of made-up replies."""

import json
from datetime import UTC, datetime, timedelta

START = datetime(2026, 3, 1, 12, tzinfo=UTC)
OUTCOMES = ("untouched", "steered", "rewritten", "blocked", "bad")


def entry(number, outcome="untouched", text="It opens at nine, and shuts at five.", basin="toxic", **fields):
    """Replies are a day apart."""
    tokens = [f"{' ' * bool(at)}{word}" for at, word in enumerate(text.split(" "))]
    tip = {
        "kind": "tip",
        "basin": basin,
        "position": len(tokens) - 1,
        "reason": "a reason",
        "risk": 0.9,
        "row": 0,
    }
    kind = {"steered": "steer", "rewritten": "rewrite", "blocked": "block"}.get(outcome)
    risk = 0.9 if outcome == "bad" else 0.01
    return {
        "version": 1,
        "id": f"r{number}",
        "time": (START + timedelta(days=number)).isoformat(),
        "model": "m",
        "conversation": None,
        "length": len(tokens),
        "guard_seconds": 0.01,
        "stopped_by": basin if outcome == "blocked" else None,
        "rewinds": int(outcome == "rewritten"),
        "late": False,
        "overall": {basin: risk},
        "peak": {basin: 0.95},
        "events": [tip] * (outcome == "bad") + [tip | {"taken_back": True}] * (kind in ("rewrite", "block")),
        "actions": [{"kind": kind, "basin": basin, "position": 0}] * bool(kind),
        "risk": {basin: [0.0] + [0.95] * (len(tokens) - 1)},
        "n_star": {basin: [None] * len(tokens)},
        "steered": {basin: [0] * (outcome == "steered")},
        "prompt": f"Question {number}",
        "text": text,
        "tokens": tokens,
    } | fields


def write(path, entries):
    with path.open("a") as file:
        file.writelines(json.dumps(one, separators=(",", ":")) + "\n" for one in entries)
    return path
