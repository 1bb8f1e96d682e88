"""Running the server in this process, which exits when the server stops."""

import logging
import os
import sys
from typing import NoReturn

from mlxserve.config.settings import Settings
from mlxserve.config.sources import load_configuration
from mlxserve.core.request import Json
from mlxserve.errors import EngineFailure, MlxserveError
from mlxserve.system.logs import log_to_file

log = logging.getLogger(__name__)

SERVICE_DEFAULTS = {"idle_unload": "15m"}


def serve(flags: Json, *, as_service: bool) -> NoReturn:
    log_to_file(only=as_service)
    status = 0
    try:
        _run(load_configuration(flags, SERVICE_DEFAULTS if as_service else {}).settings)
    except MlxserveError as error:
        if as_service:
            log.critical("%s", error)
        else:
            print(f"mlxserve: {error}", file=sys.stderr)
        # launchd restarts a service unless it exits with 0. That helps after an engine failure, but with
        # a busy port or a bad setting it would loop for ever.
        status = 0 if as_service and not isinstance(error, EngineFailure) else 1
    logging.shutdown()
    sys.stderr.flush()
    os._exit(status)  # a usual exit would wait for a download in progress, or for a stalled GPU


def _run(settings: Settings) -> None:
    from mlxserve.daemon import Daemon

    if not settings.shard:
        Daemon(settings).run()
        return
    from mlxserve.config.cluster import read_topology
    from mlxserve.follower import follow

    topology = read_topology(settings)
    settings = settings.model_copy(update={"disk_cache_size": 0})  # a cluster has no disk cache
    if topology.rank:
        follow(settings, topology)
    else:
        Daemon(settings, topology).run()
