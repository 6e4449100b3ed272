"""Threads for streams to generate in. They are kept, since torch gives each new one a new pool of its own."""

import atexit
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Protocol

SPARE_THREADS = 4  # idle ones that are kept
IDLE_SECONDS = 5.0  # and for how long: OpenMP hands work on more slowly while its threads outnumber the cores
EXIT_WAIT = 30.0  # seconds for which an exiting process waits for a running step


class Job(Protocol):
    def run(self) -> Callable[[], None]:
        """Do the work, and return what announces its end. Never raises."""

    def stop(self) -> None: ...


_idle: list["_Worker"] = []
_busy: dict[Job, threading.Event] = {}


class _Worker(threading.Thread):
    """A daemon, unlike an executor's threads, which would keep a process with an unread stream alive."""

    def __init__(self) -> None:
        super().__init__(name="tipguard-stream", daemon=True)
        self.jobs: SimpleQueue[Job] = SimpleQueue()
        self.start()

    def _serve(self, job: Job | None) -> bool:
        if job is None:
            return False
        announce = job.run()
        # Idle before the reader hears of the end, so that its next stream finds this thread.
        if stays := len(_idle) < SPARE_THREADS:
            _idle.append(self)
        announce()
        _busy.pop(job).set()
        return stays

    def _next_job(self) -> Job | None:
        with suppress(Empty):
            return self.jobs.get(timeout=IDLE_SECONDS)
        try:
            _idle.remove(self)
        except ValueError:  # it has just been picked
            return self.jobs.get()
        return None

    def run(self) -> None:
        while self._serve(self._next_job()):
            pass


def start(job: Job) -> None:
    """Run `job` at once, in an idle thread or a new one."""
    worker = None
    with suppress(IndexError):
        worker = _idle.pop()
    worker = worker or _Worker()
    _busy[job] = threading.Event()
    worker.jobs.put(job)


def wait_for(job: Job, timeout: float | None = None) -> None:
    if (ended := _busy.get(job)) and not isinstance(threading.current_thread(), _Worker):
        ended.wait(timeout)


@atexit.register
def _stop_all() -> None:
    """A daemon thread that is inside torch when Python ends would abort the process."""
    for job in (running := list(_busy)):
        job.stop()
    for job in running:
        wait_for(job, EXIT_WAIT)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)
    os.register_at_fork(after_in_child=_busy.clear)
