"""A server in a process of its own, for as long as one subcommand needs it."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from mlxserve.cli.client import Client
from mlxserve.cli.options import given_flags
from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError


@contextlib.contextmanager
def temporary_server(api_key: str | None, **settings: object) -> Iterator[Client]:
    """It has this command's flags and the config file, then `settings`, on a free loopback port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    values: Json = (
        given_flags() | settings | {"host": "127.0.0.1", "port": port, "disk_cache_size": 0, "idle_unload": 0}
    )
    variables = {
        f"MLXSERVE_{name.upper()}": ",".join(v) if isinstance(v, tuple) else str(v)
        for name, v in values.items()
    }
    client = Client(f"http://127.0.0.1:{port}", api_key)
    with tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, "-P", "-m", "mlxserve"]
        process = subprocess.Popen(
            command, env=os.environ | variables, stdin=subprocess.DEVNULL, stderr=output
        )
        try:
            while (client.health() or {}).get("status") != "ok":
                if process.poll() is not None:
                    output.seek(0)
                    raise MlxserveError(output.read().strip().rpartition("\n")[2].removeprefix("mlxserve: "))
                time.sleep(0.1)
            yield client
        finally:
            process.terminate()
            process.wait()
