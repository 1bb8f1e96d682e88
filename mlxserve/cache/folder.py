"""The disk cache's files: where they lie, and reading and writing one.

No name depends on mlx-lm's version, so the files outlive an upgrade. `tests/runner/test_stored_states.py`
fails if one changes what a stored state means.
"""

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
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError
from mlxserve.models.checkpoint import Checkpoint, read_json
from mlxserve.models.tensorfile import RawTensor, read_header, write_tensors

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
"""Version 2 adds a drafter's tensors. A file without any is still written as version 1."""
DRAFTER = "drafter-"
SUFFIX = ".safetensors"

_MODEL_FOLDER = re.compile(r".+-[0-9a-f]{16}")
_OUR_FILE = re.compile(r"(span|state|turn)-[0-9a-f-]+\.(safetensors|\w+\.partial)")
_SPARE_DISK = 2**30  # nothing is written while the disk has less than this free
_CLEARED = ".cleared"  # an empty file, whose time says when the cache was last cleared

Tensors = Mapping[str, RawTensor]


class CacheFolder:
    """One checkpoint's part of the cache. Any thread may read it, but only the engine's thread writes."""

    def __init__(self, root: Path, checkpoint: Checkpoint) -> None:
        self.root = root
        fingerprint = _checkpoint_fingerprint(checkpoint)
        self.path = root / f"{_folder_stem(checkpoint.name)}-{fingerprint}"
        self.deferred: dict[str, tuple[int, Tensors]] = {}
        """Small files that other threads want written with the next conversation, and when each was used."""

    def was_cleared_since(self, used_at: int) -> bool:
        """What was last used before the cache was cleared must not be written again, by any server."""
        try:
            return used_at <= (self.root / _CLEARED).stat().st_mtime_ns <= time.time_ns()
        except OSError:
            return False

    def read(self, name: str) -> Tensors | None:
        """A file's tensors, or None if it cannot be used. A damaged file is removed."""
        path = self.path / (name + SUFFIX)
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

    def write(self, name: str, tensors: Tensors, modified_at: int) -> int:
        """Returns the size of the file."""
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.mkdir(mode=0o700, exist_ok=True)
        if shutil.disk_usage(self.path).free < _SPARE_DISK + sum(len(t.data) for t in tensors.values()):
            raise OSError("the disk is almost full")
        # Only the owner can read what mkstemp makes.
        descriptor, partial = tempfile.mkstemp(".partial", f"{name}.", self.path)
        try:
            with os.fdopen(descriptor, "wb") as file:
                write_tensors(file, tensors, self._metadata(name, tensors))
                size = file.tell()
            os.utime(partial, ns=(modified_at, modified_at))
            Path(partial).replace(self.path / (name + SUFFIX))
        finally:
            Path(partial).unlink(missing_ok=True)
        return size

    def _metadata(self, name: str, tensors: Tensors) -> dict[str, str]:
        checksum = 0
        for key, tensor in tensors.items():
            checksum = zlib.crc32(
                tensor.data, zlib.crc32(ascii((key, tensor.dtype, tensor.shape)).encode(), checksum)
            )
        return {
            "mlxserve_format": "2" if any(key.startswith(DRAFTER) for key in tensors) else "1",
            "key": f"{self.path.name[-16:]}/{name}",
            "crc32": str(checksum),
        }


def drafter_prefix(config: Json, files: Iterable[Path], dtype: str) -> str:
    """The prefix for the names of one drafter's tensors, so that no other drafter loads them."""
    return f"{DRAFTER}{_fingerprint(config, files)}-{dtype}-"


def model_folders(root: Path) -> list[str]:
    return [folder.name for folder in _listing(root) if _MODEL_FOLDER.fullmatch(folder.name)]


def our_files(folder: Path) -> list[os.DirEntry[str]]:
    """Only files that we named: the user may point --cache-dir at a folder that holds others."""
    return [file for file in _listing(folder) if _OUR_FILE.fullmatch(file.name)]


def cached_files(root: Path) -> Iterator[os.DirEntry[str]]:
    for folder in model_folders(root):
        for file in our_files(root / folder):
            with contextlib.suppress(FileNotFoundError):
                file.stat()  # a DirEntry caches this, even if another server removes the file
                yield file


def clear(root: Path) -> int:
    """Delete every stored conversation, and note the time for any server. Returns the bytes freed."""
    with contextlib.suppress(OSError):  # then no server can write there either
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        (root / _CLEARED).touch()
        os.utime(root / _CLEARED, ns=(time.time_ns(),) * 2)  # a file system's own clock is coarser
    return delete_files({Path(file): file.stat().st_size for file in cached_files(root)})


def delete_files(sizes: dict[Path, int]) -> int:
    """Delete these files and the folders that they leave empty. Returns the bytes freed."""
    for file in sizes:
        try:
            file.unlink(missing_ok=True)
        except OSError as error:
            raise MlxserveError(f"Cannot delete {file}: {error.strerror}.") from None
    for folder in {file.parent for file in sizes}:
        with contextlib.suppress(OSError):  # it holds a file that is not ours
            folder.rmdir()
    return sum(sizes.values())


def conversations_of(root: Path, model: str) -> dict[Path, int]:
    """The size of each file that is stored for any revision of a model."""
    sizes = {Path(file): file.stat().st_size for file in cached_files(root)}
    stem = _folder_stem(model)
    return {file: size for file, size in sizes.items() if file.parent.name.rpartition("-")[0] == stem}


def _folder_stem(model: str) -> str:
    return model.replace("/", "--")[:100]


def _listing(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []


def _checkpoint_fingerprint(checkpoint: Checkpoint) -> str:
    # The stored format counts this MTP head among the weights, even if their index does not name it.
    weights = sorted({*checkpoint.weight_files, *checkpoint.folder.glob("model-mtp.safetensors")})
    if not checkpoint.adapter:
        return _fingerprint(checkpoint.config, weights)
    adapter_config, adapter_weights = checkpoint.adapter.files
    return _fingerprint(
        {"base": checkpoint.config, "adapter": read_json(adapter_config)}, [*weights, adapter_weights]
    )


def _fingerprint(config: Json, files: Iterable[Path]) -> str:
    """Hashing all the weights takes minutes, so take each file's size, time and a sample of each tensor."""
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
    for path in files:
        status = path.stat()
        digest.update(f"{path.name} {status.st_size} {status.st_mtime_ns}".encode())
        with path.open("rb", buffering=0) as file, contextlib.suppress(ValueError):  # loading will say why
            for at in read_header(file)[1].values():
                digest.update(os.pread(file.fileno(), min(at.size, 256), at.offset))
    return digest.hexdigest()[:16]
