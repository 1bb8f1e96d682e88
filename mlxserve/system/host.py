"""The machine that we run on: its files, its memory and its BLAS."""

import codecs
import ctypes
import importlib.util
import os
import platform
import resource
import sys
from pathlib import Path
from typing import Literal

import platformdirs


def is_macos() -> bool:
    return platform.system() == "Darwin"


def is_apple_silicon() -> bool:
    return is_macos() and platform.machine() == "arm64"


def state_folder(kind: Literal["config", "cache", "logs"]) -> Path:
    if home := os.environ.get("MLXSERVE_HOME"):
        root = Path(home).expanduser().absolute()
        return root if kind == "config" else root / kind
    folders = platformdirs.PlatformDirs("mlxserve")
    usual = {
        "config": folders.user_config_path,
        "cache": folders.user_cache_path,
        "logs": folders.user_log_path,
    }
    return usual[kind]


def total_memory() -> int:
    """Physical memory, or a container's share of it."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        return min(physical, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return physical


def raise_file_limit() -> None:
    """Allow as many open files as possible, since each idle connection takes one.

    Call it after importing mlx-lm, which sets the limit to 2,048 and its ceiling to 4,096.
    """
    _, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (ceiling, ceiling))


def decode_text(raw: bytes) -> str:
    """UTF-8, with or without a byte order mark, or UTF-16 with one. Editors save all three."""
    return raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")


def format_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("KB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def load_fast_blas() -> bool:
    """Put OpenBLAS ahead of the slow reference BLAS in MLX's Linux wheel. Call it before importing MLX."""
    package = importlib.util.find_spec("scipy_openblas32")
    if package is None or package.origin is None or "mlx.core" in sys.modules:
        return False
    for library in Path(package.origin).parent.glob("lib/libopenblas*.so"):
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
        return True
    return False


def trim_heap() -> None:
    """Have glibc give freed memory back to the system. Left alone, it keeps that for later."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
