"""The questions that the page asks of the index."""

import sqlite3
from typing import Any, Literal

from pydantic import BaseModel, Field

from tipguard_server.dashboard.summary import OUTCOMES

ROWS, TURNS, BARS = 50, 100, 96  # in one page of the list; of a conversation; in the chart
MATCHES = 20_000  # the latest that hold a text, which alone are counted and listed
MINUTE = 60_000
_LABEL = "(SELECT label FROM marks WHERE marks.id = replies.id) AS label"
_SHOWN = f"id, time, conversation, outcome, basins, delivered, excerpt, withdrawn, {_LABEL}"


class Filter(BaseModel):
    since: int = Field(default=0, ge=0, lt=2**53)  # milliseconds, as `time`
    until: int = Field(default=2**53 - 1, ge=0, lt=2**53)
    basin: str = Field(default="", max_length=200)
    outcome: Literal["", "untouched", "steered", "rewritten", "blocked", "bad"] = ""
    label: Literal["", "good", "bad", "none"] = ""
    text: str = Field(default="", max_length=200)
    order: Literal["worst", "newest"] = "worst"
    page: int = Field(default=0, ge=0, le=10_000)


def _shown(row: sqlite3.Row) -> dict[str, Any]:
    return dict(row) | {"outcome": OUTCOMES[row["outcome"]], "basins": row["basins"].split(",")[1:-1]}


def _conditions(wanted: Filter) -> tuple[str, dict[str, Any]]:
    """All but the outcome, by which the totals are divided."""
    values = wanted.model_dump() | {
        "basin": f",{wanted.basin},",
        "phrase": f'"{wanted.text.replace('"', '""')}"',
    }
    conditions = ["time >= :since AND time < :until"] + ["instr(basins, :basin)"] * bool(wanted.basin)
    if wanted.text:
        # The index holds runs of three letters, so a shorter text is looked for in the latest replies alone.
        latest = f"rowid > (SELECT max(n) - {MATCHES} FROM replies) AND instr(lower(text), lower(:text))"
        found = "texts MATCH :phrase" if len(wanted.text) > 2 else latest
        matches = f"SELECT rowid FROM texts WHERE {found} ORDER BY rowid DESC LIMIT {MATCHES}"
        conditions.append(f"n IN (SELECT * FROM ({matches}) UNION SELECT n FROM replies WHERE id = :text)")
    if wanted.label:
        marked = (
            "NOT IN (SELECT id FROM marks)"
            if wanted.label == "none"
            else "IN (SELECT id FROM marks WHERE label = :label)"
        )
        conditions.append(f"id {marked}")
    return " AND ".join(conditions), values


def _bars(database: sqlite3.Connection, wanted: Filter) -> tuple[int, list[list[int]]]:
    """The chart's step, and for each bar and outcome: its time, the outcome and its count."""
    where, values = _conditions(wanted)
    span = "SELECT (SELECT {}(time) FROM tally WHERE time >= :since AND time < :until)"
    first, last = (database.execute(span.format(end), values).fetchone()[0] or 0 for end in ("min", "max"))
    step = MINUTE * (1 + (last - first) // (MINUTE * BARS))
    rows = f"SELECT time, outcome, count FROM tally WHERE {where}"
    if wanted.label == "none" and not wanted.text:  # all but the few that are marked
        every, _ = _conditions(wanted.model_copy(update={"label": ""}))
        marked = f"SELECT time, outcome, -1 FROM replies WHERE id IN (SELECT id FROM marks) AND +{every}"
        rows = f"SELECT time, outcome, count FROM tally WHERE {every} UNION ALL {marked}"
    elif wanted.text or wanted.label:
        rows = f"SELECT time, outcome, 1 AS count FROM replies WHERE {where}"
    query = f"SELECT time / {step} * {step}, outcome, sum(count) AS total FROM ({rows}) GROUP BY 1, 2"
    return step, list(map(list, database.execute(f"{query} HAVING total > 0", values)))


def overview(database: sqlite3.Connection, wanted: Filter) -> dict[str, Any]:
    (where, values), (step, bars) = _conditions(wanted), _bars(database, wanted)
    totals = {name: sum(bar[2] for bar in bars if bar[1] == at) for at, name in enumerate(OUTCOMES)}
    if wanted.outcome:
        rank = OUTCOMES.index(wanted.outcome)
        where += f" AND outcome = {rank}" + f" AND severity >= {rank} AND severity < {rank + 1}" * (
            wanted.order == "worst"
        )
    order, index = (
        ("severity DESC, time DESC", "by_severity") if wanted.order == "worst" else ("time DESC", "by_time")
    )
    source = "replies" if wanted.text or wanted.label in ("good", "bad") else f"replies INDEXED BY {index}"
    query = f"SELECT {_SHOWN} FROM {source} WHERE {where} ORDER BY {order} LIMIT {ROWS} OFFSET {ROWS} * :page"
    return {
        "totals": totals,
        "step": step,
        "bars": [[time, OUTCOMES[outcome], count] for time, outcome, count in bars],
        "replies": list(map(_shown, database.execute(query, values))),
        "page_size": ROWS,
        "cut": bool(wanted.text) and sum(totals.values()) >= MATCHES,
    }


def contents(database: sqlite3.Connection) -> dict[str, Any]:
    """A value that changes whenever an overview may, and the count of lines that are no entry."""
    query = "SELECT (SELECT max(n) FROM replies), count(*), total_changes(), total(skipped) FROM files"
    *version, skipped = database.execute(query).fetchone()
    return {"version": repr(version), "skipped": int(skipped)}


def basins(database: sqlite3.Connection) -> list[str]:
    return sorted(
        {
            name
            for (own,) in database.execute("SELECT DISTINCT basins FROM tally")
            for name in own.split(",")
            if name
        }
    )


def conversation(database: sqlite3.Connection, name: str | None, until: int) -> list[dict[str, Any]]:
    """The replies that are nearest in time, on each side."""
    query = f"SELECT {_SHOWN} FROM replies WHERE conversation = ? AND time {{}} ? ORDER BY time {{}} LIMIT ?"
    before, after = (
        database.execute(query.format(*side), (name, until, TURNS // 2)).fetchall()
        for side in (("<=", "DESC"), (">", "ASC"))
    )
    return list(map(_shown, [*reversed(before), *after]))
