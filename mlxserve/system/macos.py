"""Every call that exists only on a Mac, apart from launchctl. Elsewhere each one does nothing."""

import contextlib
import os
import shutil
import subprocess

import mlx.core as mx

from mlxserve.system import host

SYSTEM_RESERVE = 3 * 2**30


def runs_on_gpu() -> bool:
    return mx.metal.is_available() and mx.default_device() == mx.gpu


def gpu_working_set() -> int | None:
    """The bytes that Metal recommends using at most."""
    if not mx.metal.is_available():
        return None
    return int(mx.device_info()["max_recommended_working_set_size"])


def wire(weight_bytes: int) -> None:
    """Keep a little more memory than the weights take from being paged out, which macOS calls wiring.

    Weights that are not wired are slow to use. The limit is no higher, since wiring most of RAM has
    frozen Macs.
    """
    if (working_set := gpu_working_set()) is None:
        return
    mx.synchronize()  # the limit must not change during an evaluation
    mx.set_wired_limit(
        max(0, min(int(weight_bytes * 1.1), working_set, host.total_memory() - SYSTEM_RESERVE))
    )


def device_name() -> str:
    return str(mx.device_info().get("device_name", "unknown"))


class KeepAwake:
    """Holds off idle sleep, which would time a client out. The display may still sleep."""

    def __init__(self) -> None:
        self._caffeinate: subprocess.Popen[bytes] | None = None

    def hold(self) -> None:
        if host.is_macos() and not self._caffeinate:
            # With a full path and close_fds=False, Python uses posix_spawn and does not fork the weights.
            program = shutil.which("caffeinate") or "/usr/bin/caffeinate"
            with contextlib.suppress(OSError):  # -w ends it with this process, even after a kill -9
                self._caffeinate = subprocess.Popen([program, "-i", "-w", str(os.getpid())], close_fds=False)

    def release(self) -> None:
        if self._caffeinate:
            self._caffeinate.terminate()
            self._caffeinate.wait()
            self._caffeinate = None
