"""The `tipguard` process: it runs the command line, and ends quietly on Ctrl+C at any moment."""

import os
import signal
import sys
from types import FrameType
from typing import NoReturn

INTERRUPTED = 128 + signal.SIGINT  # the exit code
SHOW_CURSOR = b"\x1b[?25h"  # a progress bar hides it


def _quit(*_: object) -> NoReturn:
    if os.isatty(2):
        os.write(2, SHOW_CURSOR + b"\n")
    os._exit(INTERRUPTED)


def _is_importing(frame: FrameType | None) -> bool:
    while frame and frame.f_code.co_filename != "<frozen importlib._bootstrap>":
        frame = frame.f_back
    return frame is not None


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Unwind, so that partial files and downloads are removed. A second Ctrl+C does not wait for that."""
    if _is_importing(frame):  # there, torch and others swallow the exception, rename it, or abort on it
        _quit()
    signal.signal(signal.SIGINT, _quit)
    sys.unraisablehook = _quit  # in a finaliser, Python would print the exception and go on
    raise KeyboardInterrupt


def main() -> None:
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # as it is in a script's background job
        signal.signal(signal.SIGINT, _interrupt)
    try:
        from tipguard import cli

        cli.main()
    finally:
        # Whatever a library made of the interruption is not reported. From here there is nothing to undo.
        if signal.signal(signal.SIGINT, _quit) is _quit:
            _quit()


if __name__ == "__main__":
    main()
