"""The dashboard's routes. Each runs in a thread, so that a slow query holds up no reply."""

import json
import secrets
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Body, Query
from fastapi.responses import FileResponse, Response

from tipguard.errors import TipGuardError
from tipguard.monitor.marks import Label, add_mark, marks_path, read_marks
from tipguard.monitor.reply import Entry
from tipguard_server.dashboard import queries
from tipguard_server.dashboard.index import Index
from tipguard_server.dashboard.summary import OUTCOMES, summarise
from tipguard_server.errors import ApiError

STATIC = Path(__file__).parents[1] / "static"
PAUSE = 0.002  # seconds between batches of a backlog, in which the page's questions get their turn


def _json(value: object) -> Response:
    """In ASCII, since a log may hold half a character."""
    return Response(json.dumps(value, separators=(",", ":")), media_type="application/json")


class Dashboard:
    """Logs are read only once someone has opened the page."""

    def __init__(self, index: Index) -> None:
        self.index, self._run, self._closed = index, secrets.token_hex(4), threading.Event()
        self._reader = threading.Thread()
        self._marked: object = None  # the sizes of the files of marks, as they were last read
        self._lock = threading.Lock()

    def _read_backlog(self) -> None:
        while not self._closed.wait(PAUSE) and self.index.catch_up():
            pass

    def marks(self) -> dict[str, Entry]:
        return {id_: mark for log in self.index.logs for id_, mark in read_marks(log).items()}

    def refresh(self) -> None:
        with self._lock:
            if not self._reader.is_alive() and self.index.catch_up():
                self._reader = threading.Thread(target=self._read_backlog, name="tipguard-index", daemon=True)
                self._reader.start()
            sizes = [path.exists() and path.stat().st_size for path in map(marks_path, self.index.logs)]
            if sizes != self._marked:
                labels = [(id_, mark["label"]) for id_, mark in self.marks().items()]
                with self.index.connected() as database:
                    database.execute("DELETE FROM marks")
                    database.executemany("INSERT INTO marks VALUES (?, ?)", labels)
                self._marked = sizes

    def _found(self, id_: str) -> tuple[Entry, Path | None]:
        if (found := self.index.find(id_)) is None:
            raise ApiError(
                404, "not_found", "No reply has that name. Its part of the log may have been rotated away."
            )
        return found

    def routes(self, describe: Callable[[], dict[str, Any]]) -> APIRouter:
        """`describe` gives the page what it shows of the server."""
        router, index = APIRouter(), self.index

        @router.get("/")
        def page() -> Response:
            return FileResponse(STATIC / "index.html")

        @router.get("/dashboard/state")
        def state() -> Response:
            self.refresh()
            with index.connected() as database:
                found = queries.contents(database)
            logs = [log.name for log in index.logs]
            return _json(describe() | found | {"run": self._run, "logs": logs, "unread": index.unread})

        @router.get("/dashboard/replies")
        def replies(wanted: Annotated[queries.Filter, Query()]) -> Response:
            self.refresh()
            with index.connected() as database:
                return _json(queries.overview(database, wanted) | {"basins": queries.basins(database)})

        @router.get("/dashboard/reply")
        def reply(id: str) -> Response:
            self.refresh()
            summary = summarise(entry := self._found(id)[0])
            with index.connected() as database:
                turns = queries.conversation(database, summary.conversation, summary.time)
                label = database.execute("SELECT label FROM marks WHERE id = ?", [id]).fetchone()
            shown = {"outcome": OUTCOMES[summary.outcome], "turns": turns, "label": label and label[0]}
            return _json(shown | {"entry": entry})

        @router.post("/dashboard/marks")
        def mark(id: Annotated[str, Body()], label: Annotated[Label | None, Body()] = None) -> Response:
            entry, log = self._found(id)
            if log is None:
                raise ApiError(
                    409, "no_log", "Marks are kept beside the event log. Start the server with --log."
                )
            try:
                add_mark(log, entry, label)
            except TipGuardError as error:
                raise ApiError(507, "not_stored", str(error)) from error
            return _json({"id": id, "label": label})

        @router.get("/dashboard/examples.jsonl")
        def examples() -> Response:
            marks = (mark for mark in self.marks().values() if mark.get("reply"))
            lines = (
                json.dumps({name: mark[name] for name in ("id", "prompt", "reply", "label")})
                for mark in marks
            )
            attached = {"Content-Disposition": 'attachment; filename="examples.jsonl"'}
            return Response("".join(f"{line}\n" for line in lines), 200, attached, "application/jsonl")

        return router

    def close(self) -> None:
        self._closed.set()
        if self._reader.is_alive():
            self._reader.join()
        self.index.close()
