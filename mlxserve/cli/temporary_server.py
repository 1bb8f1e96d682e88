"""A server in a process of its own, for as long as one subcommand needs it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator

import click

from mlxserve.cli.client import Client
from mlxserve.cli.options import current_settings, given_flags
from mlxserve.cli.serve import serve
from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError

_SUBCOMMAND = "serve-for-parent"


@contextlib.contextmanager
def temporary_server(api_key: str | None, *, port: int = 0, **settings: object) -> Iterator[Client]:
    """It has this command's flags and the config file, then `settings`, on loopback. Port 0 is a free one."""
    if current_settings().shard:
        raise MlxserveError(
            "With --shard, this command cannot start a server of its own. Start every rank first."
        )
    port = port or _free_port()
    values: Json = given_flags() | settings | {"host": "127.0.0.1", "port": port}
    variables = {
        f"MLXSERVE_{name.upper()}": ",".join(v) if isinstance(v, tuple) else str(v)
        for name, v in values.items()
    }
    client = Client(f"http://127.0.0.1:{port}", api_key)
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "mlxserve", _SUBCOMMAND],
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,  # out of the reach of Ctrl-C and Ctrl-Z
        )
        assert process.stdin
        try:
            while not _is_ready(client, process.pid):
                if process.poll() is not None:
                    output.seek(0)
                    cause = output.read().strip().rpartition("\n")[2].removeprefix("mlxserve: ")
                    killed = f"The server was ended by signal {-process.returncode} as it started."
                    raise MlxserveError(killed if process.returncode < 0 else cause)
                time.sleep(0.1)
            yield client
        finally:
            process.stdin.close()
            with contextlib.suppress(KeyboardInterrupt):  # it finishes saving its cache by itself
                process.wait()


@click.command(_SUBCOMMAND, hidden=True)
def serve_for_parent() -> None:
    """Serve until standard input closes, as it does even if the parent is killed."""

    def stop_at_end_of_input() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_at_end_of_input, name="parent", daemon=True).start()
    serve(as_service=False)


def _is_ready(client: Client, pid: int) -> bool:
    health = client.health() or {}
    return health.get("status") == "ok" and health["pid"] == pid  # another may have taken the port first


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
    return port
