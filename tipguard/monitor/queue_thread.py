"""A bounded queue with a thread behind it, so that whoever hands over work never waits for it."""

import os
import threading
import time
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

EXIT_SECONDS = 5.0  # that a process waits, as it exits, for what is still queued

_running: weakref.WeakKeyDictionary[QueueThread[Any], None] = weakref.WeakKeyDictionary()  # oldest first


class _End:
    """The last thing in a queue."""


class QueueThread[Item]:
    """Calls `handle` with each item, in order, in a thread of its own. `handle` must not raise."""

    def __init__(
        self,
        name: str,
        handle: Callable[[Item], None],
        capacity: int,
        at_end: Callable[[], None] = lambda: None,
    ) -> None:
        self.name, self._handle, self._capacity, self._at_end = name, handle, capacity, at_end
        self._stopped = False
        self._start()
        _running[self] = None

    def _start(self) -> None:
        # Unlike Queue, SimpleQueue may be entered again by a finaliser that interrupts it.
        self._queue: SimpleQueue[Item | threading.Event | _End] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=f"tipguard-{self.name}", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while not isinstance(item := self._queue.get(), _End):
            if isinstance(item, threading.Event):
                item.set()
            else:
                self._handle(item)
        self._at_end()

    def offer(self, item: Item) -> bool:
        """Queue the item if there is room, and say whether there was."""
        if self._stopped or self._queue.qsize() >= self._capacity:
            return False
        self._queue.put(item)
        return True

    def drain(self, deadline: float) -> bool:
        """Wait for what is queued now, until `time.monotonic()` reaches the deadline."""
        left = max(deadline - time.monotonic(), 0)
        if self._stopped:
            self._thread.join(left)
            return not self._thread.is_alive()
        reached = threading.Event()
        self._queue.put(reached)
        return reached.wait(left)

    def stop(self) -> None:
        """Take no more items. The thread ends after those already queued."""
        self._stopped = True
        self._queue.put(_End())


def _drain_all() -> None:
    deadline = time.monotonic() + EXIT_SECONDS
    for thread in list(_running):
        thread.drain(deadline)


def _restart_all() -> None:
    """A forked worker, such as gunicorn's, inherits no threads. What was queued stays with the parent."""
    for thread in list(_running):
        if not thread._stopped:
            thread._start()


# Finalisers run at exit newest first, so this follows any that records a last reply. `atexit` might not.
weakref.finalize(QueueThread, _drain_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_all)
