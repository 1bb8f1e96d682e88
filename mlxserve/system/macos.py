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


def wire(weight_bytes: int, incoming_bytes: int) -> None:
    """Keep the weights from being paged out, which macOS calls wiring. They are slow to use otherwise.

    MLX wires buffers as they come, and a lower limit unwires any. So the limit covers all that is in use, the
    weights that are yet to be read, and a little more. It is no higher, since wiring most of RAM has frozen
    Macs.
    """
    if (working_set := gpu_working_set()) is None:
        return
    mx.synchronize()  # the limit must not change during an evaluation
    mx.clear_cache()  # or spare buffers would take the room
    wanted = mx.get_active_memory() + incoming_bytes + weight_bytes // 10 if weight_bytes else 0
    mx.set_wired_limit(max(0, min(wanted, working_set, host.total_memory() - SYSTEM_RESERVE)))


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
