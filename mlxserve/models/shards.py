"""Which files in a folder are a model's weights, and whether they are all there."""

import json
import re
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from mlxserve.core.request import Json

WEIGHTS = "model*.safetensors"
INDEX = "model.safetensors.index.json"
TOWER_TENSOR = re.compile(
    r"(?:model\.)?(?:language_model\.)?"
    r"((?:visual|vision_(?:tower|model|embedder)|embed_vision|connector|multi_modal_projector)\..+)"
)
_SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d+)-of-(?P<total>\d+)\.safetensors")


def weight_files(folder: Path) -> list[Path]:
    return _files_of_a_valid_index(folder) or sorted(file for file in folder.glob(WEIGHTS) if file.is_file())


def missing_weights(folder: Path) -> str | None:
    if _files_of_a_valid_index(folder):
        return None
    present = {file.name for file in folder.glob(WEIGHTS) if file.is_file()}
    if not present:
        return "model.safetensors"
    shards = filter(None, map(_SHARD.fullmatch, present))
    series = {(shard["stem"], len(shard["number"]), shard["total"]) for shard in shards}
    indexed = _indexed_files(folder) if series else set()
    expected = {name for stem, width, total in series for name in _shard_names(stem, width, total, indexed)}
    return min(expected - present, default=None)


def tower_names(folder: Path, config: Json) -> list[str]:
    """What the config and the index give as a vision tower's own files. See `is_weights_within`."""
    if not config.get("vision_config"):
        return []
    indexed = {file for tensor, file in _weight_map(folder).items() if TOWER_TENSOR.fullmatch(tensor)}
    names = {name for name in indexed if "/" in name or not fnmatchcase(name, WEIGHTS)}
    if isinstance(optiq := config.get("optiq_vision"), dict) and optiq.get("sidecar"):
        names.add(str(optiq["sidecar"]))
    return sorted(names)


def is_weights_within(name: str) -> bool:
    """Whether a path that a checkpoint gives is a safetensors file in its own folder.

    The path is not resolved, since in the hub's cache every file is a link that leads out of the folder.
    """
    path = PurePosixPath(name)
    stays_inside = not path.is_absolute() and ".." not in path.parts
    return stays_inside and path.suffix == ".safetensors" and name.isprintable()


def _files_of_a_valid_index(folder: Path) -> list[Path]:
    """An index that names absent files is not valid. Beside the usual shards, other files are extras."""
    named = sorted(folder / name for name in _indexed_files(folder))
    shards = [file for file in named if file.parent == folder and file.match(WEIGHTS)]
    files = shards or named
    return files if all(file.parent == folder and file.is_file() for file in files) else []


def _shard_names(stem: str, width: int, total: str, indexed: set[str]) -> set[str]:
    """Names alone do not say where a series begins and ends: gpt-oss has shards 0 to 2 "of 2".

    The index counts only for the series that it names, because converted models often keep a stale one.
    """
    zeroth, *counted = (f"{stem}-{n:0{width}}-of-{total}.safetensors" for n in range(int(total) + 1))
    if zeroth in indexed:
        return {zeroth, *counted[:-1]} | indexed.intersection(counted)
    return set(counted)


def _indexed_files(folder: Path) -> set[str]:
    return set(_weight_map(folder).values())


def _weight_map(folder: Path) -> dict[str, str]:
    try:
        index = json.loads((folder / INDEX).read_bytes())
        return {tensor: str(file) for tensor, file in index["weight_map"].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):  # mlx-lm loads without it
        return {}
