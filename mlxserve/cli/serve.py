"""Running the daemon as this process's whole life."""

import logging
import os
import sys
from typing import NoReturn

from mlxserve.cli.options import given_flags
from mlxserve.config.sources import load_configuration
from mlxserve.errors import EngineFailure, MlxserveError
from mlxserve.system.logs import log_to_file

log = logging.getLogger(__name__)

SERVICE_DEFAULTS = {"idle_unload": "15m"}


def serve(*, as_service: bool) -> NoReturn:
    from mlxserve.daemon import Daemon

    log_to_file(only=as_service)
    status = 0
    try:
        Daemon(load_configuration(given_flags(), SERVICE_DEFAULTS if as_service else {}).settings).run()
    except MlxserveError as error:
        if as_service:
            log.critical("%s", error)
        else:
            print(f"mlxserve: {error}", file=sys.stderr)
        # launchd restarts on any other status than 0, and would loop for ever on a busy port.
        status = 0 if as_service and not isinstance(error, EngineFailure) else 1
    logging.shutdown()
    sys.stderr.flush()
    os._exit(status)  # a usual exit would wait for a download in progress, or for a stalled GPU
