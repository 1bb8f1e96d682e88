"""Which files in a folder are a model's weights, and whether they are all there."""

import json
import re
from pathlib import Path

WEIGHTS = "model*.safetensors"
INDEX = "model.safetensors.index.json"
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
    try:
        return set(map(str, json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):  # mlx-lm loads without it
        return set()
