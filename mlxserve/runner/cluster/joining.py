"""What must be the same on every rank, and starting MLX's own link once it is."""

import hashlib
import json
import logging
import os
import platform
import signal
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxserve.config.cluster import Topology
from mlxserve.errors import EngineFailure, first_line
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.tensorfile import read_header

log = logging.getLogger(__name__)

NETWORK_ADVICE = (
    "Check the addresses in the hostfile. On macOS, Python also needs the Local Network permission, "
    "in System Settings under Privacy & Security."
)

_SAMPLE_BYTES = 256
_CONNECTING_SECONDS = 55


def identity_of(checkpoint: Checkpoint, topology: Topology) -> dict[str, str]:
    return {
        **{f"version of {package}": version(package) for package in ("mlxserve", "mlx", "mlx-lm")},
        "build of mlxserve": _source_digest(),
        "kind of machine": f"{platform.system()} {platform.machine()}",
        "hostfile": " ".join(topology.files.values()),
        "checkpoint": _checkpoint_digest(checkpoint),
    }


def first_difference(theirs: dict[str, str], ours: dict[str, str]) -> str | None:
    """The end of a sentence that begins with the other rank's name, or None if nothing differs."""
    name = next((name for name in ours if theirs.get(name) != ours[name]), None)
    return name and f"has another {name}: {theirs.get(name)}, where rank 0 has {ours[name]}"


def connect_mlx(topology: Topology) -> Any:
    """Returns MLX's group. Call it once, on the thread that owns MLX, when every rank has joined."""
    with tempfile.TemporaryDirectory(prefix="mlxserve-") as scratch:
        os.environ.update(topology.variables)
        for variable, content in topology.files.items():
            (file := Path(scratch, variable)).write_text(content)
            os.environ[variable] = str(file)
        log.info(
            "Starting MLX's link. If another rank cannot be reached, this one ends in %d seconds.",
            _CONNECTING_SECONDS,
        )
        signal.alarm(_CONNECTING_SECONDS)  # MLX waits for ever, and no thread of ours can run meanwhile
        try:
            return mx.distributed.init(strict=True, backend=topology.backend)
        except Exception as error:
            message = f"MLX cannot start its {topology.backend} link: {first_line(error)}. {NETWORK_ADVICE}"
            raise EngineFailure(message) from error
        finally:
            signal.alarm(0)


def _source_digest() -> str:
    """Installs from git can differ under one version number."""
    root = Path(__file__).parents[2]
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(root.rglob("*.py")))).hexdigest()[:12]


def _checkpoint_digest(checkpoint: Checkpoint) -> str:
    """Hashing all the weights takes minutes, so take a sample of each tensor."""
    checkpoint.check_weights()
    digest = hashlib.sha256(json.dumps(checkpoint.config, sort_keys=True).encode())
    for path in checkpoint.weight_files:
        with path.open("rb", buffering=0) as file:
            for name, at in read_header(file)[1].items():
                digest.update(f"{name} {at.dtype} {at.shape}".encode())
                digest.update(os.pread(file.fileno(), min(at.size, _SAMPLE_BYTES), at.offset))
    return digest.hexdigest()[:12]
