"""What mlxserve reads from the machine, and asks of it."""

import subprocess
import sys
from pathlib import Path

import psutil

from mlxserve.system import host

PRINT_FILE_LIMIT = """
import resource
from mlxserve.config.settings import Settings
from mlxserve.daemon import Daemon
Daemon(Settings(port=0))
print(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
"""


def test_memory_is_the_machines_outside_a_container(monkeypatch):
    physical = psutil.virtual_memory().total
    monkeypatch.delattr(psutil, "virtual_memory")  # it can raise on macOS
    monkeypatch.setattr(Path, "read_text", lambda _: "max")
    assert host.total_memory() == physical


def test_the_server_may_open_as_many_files_as_the_manual_says():
    """In a new process, since mlx-lm sets the limit when it is first imported."""
    limit = int(subprocess.check_output([sys.executable, "-c", PRINT_FILE_LIMIT]))
    assert (
        f"connections, are limited to {limit:,}" in (Path(__file__).parents[2] / "docs/limits.md").read_text()
    )
