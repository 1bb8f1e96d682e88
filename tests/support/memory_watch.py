"""A server's memory as Linux counts it, which includes what MLX does not."""

from pathlib import Path

import pytest

from mlxserve.system import macos
from support.harness import user

needs_proc = pytest.mark.skipif(
    not Path("/proc/self/clear_refs").exists(), reason="the peak is read from /proc"
)

as_a_cpu_frees = pytest.mark.xfail(
    macos.runs_on_gpu(), reason="Metal holds buffers until their command buffer ends", strict=False
)
"""For a test of MLX's peak memory, whose bounds were found on a CPU."""

# glibc keeps freed blocks of up to 32 MB. This stops that, so that the peak is the server's own.
WITHOUT_A_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(256 * 2**10)}


class MemoryWatch:
    """The process's high-water mark, beyond what it took at rest."""

    def __init__(self, server):
        self._status = Path(f"/proc/{server.process.pid}/status")
        server.chat([user("Hi")], thinking_budget=0)
        self._status.with_name("clear_refs").write_text("5")
        self._idle = self._high_water()

    @property
    def peak(self):
        return self._high_water() - self._idle

    def _high_water(self):
        return next(1024 * int(line.split()[1]) for line in self._status.open() if line.startswith("VmHWM"))
