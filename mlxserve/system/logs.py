"""Where the log goes."""

import contextlib
import logging
import os
from logging.handlers import RotatingFileHandler
from pathlib import Path

from mlxserve.system.host import state_folder

_FILE_BYTES = 5 * 2**20
_OLD_FILES = 3


def log_file() -> Path:
    return state_folder("logs") / "mlxserve.log"


def crash_log() -> Path:
    """Where launchd sends the service's output. It gets only what bypasses logging, such as a crash."""
    return state_folder("logs") / "crashes.log"


def log_to_console() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("mlxserve").setLevel(logging.INFO)


def log_to_file(*, only: bool = False) -> None:
    """With `only`, the log no longer goes to the console too."""
    root = logging.getLogger()
    try:
        log_file().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        handler = RotatingFileHandler(
            log_file(), maxBytes=_FILE_BYTES, backupCount=_OLD_FILES, encoding="utf-8"
        )
    except OSError as error:
        root.warning("Cannot write the log in %s: %s.", log_file().parent, error.strerror)
        return
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.raiseExceptions = False  # or a full disk would print a traceback for every line
    root.handlers = [handler] if only else [*root.handlers, handler]
    with contextlib.suppress(OSError):
        if crash_log().stat().st_size > _FILE_BYTES:  # launchd never rotates it
            os.truncate(crash_log(), 0)
