"""This Mac's place in a cluster, from MLX's own variables and hostfiles or from --rank and --hostfile."""

import itertools
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from mlxserve.config.settings import Settings, flag_name
from mlxserve.errors import MlxserveError
from mlxserve.system.host import decode_text

T = TypeVar("T")

_FIRST_PORT = 32323  # as in mlx.launch
_TOO_FEW = "--shard needs at least two Macs in the hostfile."
_NOT_WITH_SHARD = ("adapter_path", "stream_experts", "draft_model", "embedding_model", "rerank_model")

_RingHosts = list[list[str]]
"""Each rank's addresses."""
_Devices = list[list[str | list[str] | None]]
"""Each rank's RDMA device for each other rank."""


@dataclass(frozen=True)
class Topology:
    rank: int
    size: int
    backend: Literal["ring", "jaccl"]
    address: tuple[str, int]
    """Rank 0's host and port. The ranks first meet there, and then MLX takes the port over."""
    key: str = field(repr=False)
    variables: dict[str, str]
    """The environment variables that MLX needs."""
    files: dict[str, str]
    """The content of each file that MLX needs, by the variable that must give its path."""


class _Host(BaseModel):
    ips: list[str] = Field(default_factory=list)
    rdma: list[str | list[str] | None] = Field(default_factory=list)


class _LaunchHostfile(BaseModel):
    """As mlx.distributed_config writes it for mlx.launch."""

    backend: Literal["", "ring", "jaccl", "jaccl-ring"] = ""
    envs: list[Annotated[str, Field(pattern="^[^=]+=")]] = Field(default_factory=list)
    hosts: list[_Host]


_Hostfile = _RingHosts | list[_Host] | _LaunchHostfile
_HOSTFILE = TypeAdapter[_Hostfile](_Hostfile)


def read_topology(settings: Settings) -> Topology:
    """MLX's variables come before our settings, since mlx.launch gives every rank the same command."""
    if not settings.cluster_key:
        raise MlxserveError(
            "--shard needs a secret that all the Macs share. Set MLXSERVE_CLUSTER_KEY on each."
        )
    key, rank = settings.cluster_key.get_secret_value().strip(), _rank(settings)
    if devices := os.environ.get("MLX_IBV_DEVICES"):
        coordinator = os.environ.get("MLX_JACCL_COORDINATOR", "")
        topology = _jaccl(_read(Path(devices), TypeAdapter(_Devices)), coordinator, rank, key, {})
    elif hostfile := os.environ.get("MLX_HOSTFILE") or settings.hostfile:
        topology = _from_hostfile(Path(hostfile), rank, key)
    else:
        raise MlxserveError("--shard needs a list of the Macs. Start with mlx.launch, or give --hostfile.")
    if topology.size < 2:
        raise MlxserveError(_TOO_FEW)
    if rank >= topology.size:
        raise MlxserveError(f"This is rank {rank}, and the hostfile has only ranks 0 to {topology.size - 1}.")
    return topology


def check_features(settings: Settings) -> None:
    """Refuse the features that do not work with --shard. `settings` include the model's section."""
    given = [flag_name(name) for name in _NOT_WITH_SHARD if getattr(settings, name)]
    given += ["--speculate model"] if settings.speculate == "model" else []
    if given:
        raise MlxserveError(f"{' and '.join(given)} cannot be used with --shard.")


def _rank(settings: Settings) -> int:
    stated = os.environ.get("MLX_RANK", "").strip()
    if stated and not stated.isdecimal():
        raise MlxserveError(f"MLX_RANK is {stated!r}. It must be a number, from 0.")
    if not stated and settings.rank is None:
        raise MlxserveError("--shard needs this Mac's number. Start with mlx.launch, or give --rank.")
    return int(stated or settings.rank or 0)


def _from_hostfile(path: Path, rank: int, key: str) -> Topology:
    """The file is a ring's lists of addresses, a list of hosts, or mlx.launch's object that holds one."""
    content = _read(path, _HOSTFILE)
    if isinstance(content, list):
        if ring := [host for host in content if isinstance(host, list)]:
            return _ring(ring, rank, key, {})
        content = _LaunchHostfile(hosts=[host for host in content if isinstance(host, _Host)])
    hosts = content.hosts
    if len(hosts) < 2:
        raise MlxserveError(_TOO_FEW)
    if not hosts[0].ips:
        raise MlxserveError(f"{path} gives no address for rank 0.")
    variables = dict(assignment.split("=", 1) for assignment in content.envs)
    if content.backend.startswith("jaccl"):
        variables |= {"MLX_JACCL_RING": "1"} if content.backend == "jaccl-ring" else {}
        return _jaccl([host.rdma for host in hosts], f"{hosts[0].ips[0]}:{_FIRST_PORT}", rank, key, variables)
    ports = itertools.count(_FIRST_PORT)
    return _ring([[f"{ip}:{next(ports)}" for ip in host.ips] for host in hosts], rank, key, variables)


def _ring(hosts: _RingHosts, rank: int, key: str, variables: dict[str, str]) -> Topology:
    if [] in hosts:
        raise MlxserveError(f"The hostfile gives no address for rank {hosts.index([])}.")
    addresses = [_split_address(address) for host in hosts for address in host]  # this checks them all
    files = {"MLX_HOSTFILE": json.dumps(hosts)}
    return Topology(rank, len(hosts), "ring", addresses[0], key, variables | {"MLX_RANK": str(rank)}, files)


def _jaccl(devices: _Devices, coordinator: str, rank: int, key: str, variables: dict[str, str]) -> Topology:
    variables = variables | {"MLX_RANK": str(rank), "MLX_JACCL_COORDINATOR": coordinator}
    files = {"MLX_IBV_DEVICES": json.dumps(devices)}
    return Topology(rank, len(devices), "jaccl", _split_address(coordinator), key, variables, files)


def _split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise MlxserveError(f"{address!r} is not a rank's address, such as 192.168.0.1:{_FIRST_PORT}.")
    return host, int(port)


def _read(path: Path, shape: TypeAdapter[T]) -> T:
    try:
        return shape.validate_python(json.loads(decode_text(path.read_bytes()).strip() or "[]"))
    except OSError as error:
        raise MlxserveError(f"Cannot read {path}: {error.strerror}.") from None
    except ValidationError:
        example = f'[["192.168.0.1:{_FIRST_PORT}"], ["192.168.0.2:{_FIRST_PORT}"]]'
        raise MlxserveError(f"{path} is not one of MLX's hostfiles, such as {example}.") from None
    except ValueError as error:
        raise MlxserveError(f"{path} is not valid JSON: {error}.") from None
