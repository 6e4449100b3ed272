"""Running the server: the web side in a thread of its own, and the engine tended in the caller's."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from tipguard.errors import TipGuardError
from tipguard.monitor.eventlog import is_log
from tipguard_server.dashboard.index import Index
from tipguard_server.dashboard.routes import Dashboard
from tipguard_server.service import Service
from tipguard_server.settings import Settings
from tipguard_server.web.app import create_app, create_viewer
from tipguard_server.web.gate import is_loopback

logger = logging.getLogger("tipguard.server")


def _check(settings: Settings) -> None:
    key = settings.api_key
    if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
        raise TipGuardError("The API key must be printable ASCII, without spaces, and not empty.")
    if key is None and not is_loopback(settings.host):
        raise TipGuardError(
            f"Other machines could reach the address {settings.host!r}, so it needs an API key. "
            "Set TIPGUARD_API_KEY, or leave --host out."
        )


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host.strip("[]"), port), family=family)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise TipGuardError(
            f"Cannot listen on {host}, port {port}: {cause}. Choose another --port or --host."
        ) from error
    # Connections inherit it. Without it, each small response waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _Web:
    """Takes its port at once, so that a mistake shows before any long work."""

    def __init__(self, settings: Settings, app: Callable[[], ASGIApp]) -> None:
        _check(settings)
        self._listener = _listen(settings.host, settings.port)
        host, port = self._listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        try:
            config = uvicorn.Config(
                app(),
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                server_header=False,
                timeout_graceful_shutdown=settings.grace_seconds,
            )
        except BaseException:
            self._listener.close()
            raise
        self._web = uvicorn.Server(config)

    def stop(self) -> None:
        """Take no more requests, and let those accepted finish. Safe in a signal handler."""
        self._web.should_exit = True


class Viewer(_Web):
    """The dashboard of some event logs, with no model."""

    def __init__(self, settings: Settings, logs: Sequence[Path]) -> None:
        for log in logs:
            if not is_log(log):
                raise TipGuardError(f"{log} is not an event log. Give the path that a monitor wrote.")

        def app() -> ASGIApp:
            self._dashboard = Dashboard(Index(logs))
            return create_viewer(self._dashboard, settings.api_key)

        super().__init__(settings, app)

    def run(self) -> None:
        try:
            self._dashboard.refresh()
            self._web.run([self._listener])
        finally:
            self._dashboard.close()


class Server(_Web):
    def __init__(self, settings: Settings) -> None:
        def app() -> ASGIApp:
            self.service = Service(settings)
            return create_app(self.service)

        super().__init__(settings, app)

    def run(self, load: Callable[[], tuple[Any, Any]]) -> None:
        """Serve the model and tokenizer that `load` returns, until `stop`. /healthz is 503 until then."""
        service = self.service
        web = threading.Thread(
            target=self._web.run, args=[[self._listener]], name="tipguard-web", daemon=True
        )
        web.start()
        try:
            logger.info("Listening on %s. Loading and calibrating %s.", self.url, service.settings.name)
            from tipguard_server.generation.engine import Engine

            # OpenMP keeps a pool for each thread that has computed, and a spare pool slows the engine's.
            with ThreadPoolExecutor(1, "tipguard-loader") as loader:
                engine = loader.submit(Engine, load, service.settings, service.monitor).result()
            service.engine = engine
            actions = ", ".join(f"{name} ({action})" for name, action in engine.actions.items())
            logger.info("Guarding %s. The API is at %s/v1", actions, self.url)
            logger.info("The dashboard is at %s/", self.url)
            engine.run(lambda: not web.is_alive())
        finally:
            self._web.should_exit = self._web.force_exit = True
            web.join()
            service.close()

    def on_signal(self, number: int, frame: object) -> None:
        """Stop gently, but at once during start-up or on a second Ctrl+C. Supervisors may repeat SIGTERM."""
        if self.service.engine is None:
            os._exit(128 + number)  # a load cannot be interrupted, and there is nothing yet to flush
        if self._web.should_exit and number == signal.SIGINT:
            raise SystemExit(128 + number)
        self.stop()
