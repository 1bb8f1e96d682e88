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
    """What launchd captures: only what is printed when logging itself is out of reach."""
    return state_folder("logs") / "crashes.log"


def log_to_console() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("mlxserve").setLevel(logging.INFO)


def log_to_file(*, only: bool = False) -> None:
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
    logging.raiseExceptions = False  # a full disk must not fill the console too
    root.handlers = [handler] if only else [*root.handlers, handler]
    with contextlib.suppress(OSError):
        if crash_log().stat().st_size > _FILE_BYTES:  # launchd never rotates it
            os.truncate(crash_log(), 0)
