"""A server in a process of its own, for as long as one subcommand needs it."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import IO, Any

import click

from mlxserve.cli.client import Client
from mlxserve.cli.options import current_settings, given_flags
from mlxserve.cli.serve import serve
from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError

_SUBCOMMAND = "serve-for-parent"


@contextlib.contextmanager
def temporary_server(api_key: str | None, *, port: int = 0, **settings: Any) -> Iterator[Client]:
    """Start a server on loopback, and stop it when the block ends. Port 0 picks a free one.

    It gets this command's flags, variables and config file, and `settings` override those.
    """
    if current_settings().shard:
        raise MlxserveError(
            "With --shard, this command cannot start a server of its own. Start every rank first."
        )
    port = port or _free_port()
    client = Client(f"http://127.0.0.1:{port}", api_key)
    with tempfile.TemporaryFile("w+") as output:
        process = _start(given_flags() | settings | {"host": "127.0.0.1", "port": port}, output)
        assert process.stdin
        try:
            _wait_until_ready(client, process, output)
            yield client
        finally:
            process.stdin.close()
            with contextlib.suppress(KeyboardInterrupt):  # it finishes saving its cache by itself
                process.wait()


@click.command(_SUBCOMMAND, hidden=True)
def serve_for_parent() -> None:
    """Serve until standard input closes, as it does even if the parent is killed."""

    flags = json.loads(sys.stdin.readline())

    def stop_at_end_of_input() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_at_end_of_input, name="parent", daemon=True).start()
    serve(flags, as_service=False)


def _start(flags: Json, output: IO[str]) -> subprocess.Popen[bytes]:
    """The flags go through a pipe, where other users cannot see a key."""
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "mlxserve", _SUBCOMMAND],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        start_new_session=True,  # out of the reach of Ctrl-C and Ctrl-Z
    )
    assert process.stdin
    process.stdin.write(json.dumps(flags, default=str).encode() + b"\n")
    process.stdin.flush()
    return process


def _wait_until_ready(client: Client, process: subprocess.Popen[bytes], output: IO[str]) -> None:
    while not _is_ready(client, process.pid):
        if process.poll() is None:
            time.sleep(0.1)
        elif process.returncode < 0:
            raise MlxserveError(f"The server was ended by signal {-process.returncode} as it started.")
        else:
            output.seek(0)
            last_line = output.read().strip().rpartition("\n")[2]
            raise MlxserveError(last_line.removeprefix("mlxserve: "))


def _is_ready(client: Client, pid: int) -> bool:
    health = client.health() or {}
    return health.get("status") == "ok" and health["pid"] == pid  # another may have taken the port first


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as sock:
        port: int = sock.getsockname()[1]
    return port
