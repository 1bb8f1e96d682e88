"""The disk cache's files. The folder is its own index, so servers can share it and crash safely."""

import contextlib
import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.tensorfile import RawTensor, read_header, write_tensors

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
SHORTEST_CONVERSATION = 512
"""Fewer tokens than this are quicker to compute again than they are worth in wear on an SSD."""

_SUFFIX = ".safetensors"
_MODEL_FOLDER = re.compile(r".+-[0-9a-f]{16}")
_OUR_FILE = re.compile(r"(span|state|turn)-[0-9a-f-]+\.(safetensors|\w+\.partial)")
_SPARE_DISK = 2**30
_ABANDONED_SECONDS = 3600

Tensors = Mapping[str, RawTensor]


class CacheFolder:
    """One checkpoint's part of the cache. Any thread may read; only the engine's writes."""

    def __init__(self, root: Path, checkpoint: Checkpoint, limit: int) -> None:
        self.root = root
        self.limit = limit
        self.path = root / f"{checkpoint.name.replace('/', '--')[:100]}-{_fingerprint(checkpoint)}"
        self.deferred: dict[str, Tensors] = {}
        """Small files that other threads want written when the engine is next idle."""

    def names(self) -> set[str]:
        return {
            file.name.removesuffix(_SUFFIX) for file in _listing(self.path) if file.name.endswith(_SUFFIX)
        }

    def read(self, name: str) -> Tensors | None:
        path = self.path / (name + _SUFFIX)
        try:
            with path.open("rb") as file:
                metadata, locations = read_header(file)
                file.seek(0)
                content = memoryview(file.read())
            version = str(metadata.get("mlxserve_format"))
            if version.isdigit() and int(version) > FORMAT_VERSION:
                log.warning("Skipping the cache file %s: a newer mlxserve wrote it.", path)
                return None
            tensors = {
                key: RawTensor(at.dtype, at.shape, content[at.offset : at.offset + at.size])
                for key, at in locations.items()
            }
            if metadata != self._metadata(name, tensors):
                raise ValueError("it is damaged, or was written for something else")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            log.warning("Cannot read the cache file %s: %s.", path, error.strerror)
            return None
        except ValueError as error:
            log.warning("Dropping the cache file %s: %s.", path, error)
            with contextlib.suppress(OSError):
                path.unlink()
            return None
        return tensors

    def write(self, name: str, tensors: Tensors) -> None:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.mkdir(mode=0o700, exist_ok=True)
        if shutil.disk_usage(self.path).free < _SPARE_DISK + sum(len(t.data) for t in tensors.values()):
            raise OSError("the disk is almost full")
        # Only the owner can read what mkstemp makes.
        descriptor, partial = tempfile.mkstemp(".partial", f"{name}.", self.path)
        try:
            with os.fdopen(descriptor, "wb") as file:
                write_tensors(file, tensors, self._metadata(name, tensors))
            Path(partial).replace(self.path / (name + _SUFFIX))
        finally:
            Path(partial).unlink(missing_ok=True)

    def touch(self, name: str, when_ns: int) -> bool:
        """Mark a file as used. False if it is not there."""
        try:
            os.utime(self.path / (name + _SUFFIX), ns=(when_ns, when_ns))
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def make_room(self, needed: int) -> None:
        """Remove the least recently used files of any model, and what a crash left half written."""
        files = sorted(cached_files(self.root), key=lambda file: file.stat().st_mtime_ns)
        excess = sum(file.stat().st_size for file in files) + needed - self.limit
        long_ago = time.time() - _ABANDONED_SECONDS
        for file in files:
            if excess > 0 or (not file.name.endswith(_SUFFIX) and file.stat().st_mtime < long_ago):
                Path(file).unlink(missing_ok=True)
                excess -= file.stat().st_size

    def _metadata(self, name: str, tensors: Tensors) -> dict[str, str]:
        checksum = 0
        for key, tensor in tensors.items():
            checksum = zlib.crc32(
                tensor.data, zlib.crc32(ascii((key, tensor.dtype, tensor.shape)).encode(), checksum)
            )
        return {
            "mlxserve_format": str(FORMAT_VERSION),
            "key": f"{self.path.name[-16:]}/{name}",
            "crc32": str(checksum),
        }


def cached_files(root: Path) -> Iterator[os.DirEntry[str]]:
    """Only files that we named: the user may point --cache-dir at a folder that holds others."""
    for folder in _listing(root):
        for file in _listing(Path(folder)) if _MODEL_FOLDER.fullmatch(folder.name) else ():
            if _OUR_FILE.fullmatch(file.name):
                with contextlib.suppress(FileNotFoundError):
                    file.stat()  # the entry remembers it, even if another server removes the file
                    yield file


def _listing(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []


def _fingerprint(checkpoint: Checkpoint) -> str:
    """Hashing all the weights takes minutes, so take each file's size, time and a sample of each tensor."""
    digest = hashlib.sha256(json.dumps(checkpoint.config, sort_keys=True).encode())
    for path in checkpoint.weight_files:
        status = path.stat()
        digest.update(f"{path.name} {status.st_size} {status.st_mtime_ns}".encode())
        with path.open("rb", buffering=0) as file, contextlib.suppress(ValueError):  # loading will say why
            for at in read_header(file)[1].values():
                digest.update(os.pread(file.fileno(), min(at.size, 256), at.offset))
    return digest.hexdigest()[:16]
