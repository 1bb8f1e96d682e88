"""Hugging Face's cache on this disk, which other programs write too. Nothing here uses the network."""

import contextlib
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

import huggingface_hub.constants
from huggingface_hub.errors import CachedRepoTreeNotFoundError
from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

from mlxserve.errors import MlxserveError
from mlxserve.models.checkpoint import read_json
from mlxserve.models.drafters.formats import drafter_format
from mlxserve.models.files import NEEDED_FILES, VOCABULARIES
from mlxserve.models.shards import missing_weights

FileSizes = dict[str, int]
"""The size of each file, by its path within a repository."""

_LOCK_SECONDS = 0.1


def repository_folder(model: str) -> Path:
    return _root() / f"models--{model.replace('/', '--')}"


def repository_names() -> list[str]:
    """The name of every repository in the cache, even one that is only partly downloaded."""
    folders = _root().glob("models--*--*")
    return sorted(folder.name.removeprefix("models--").replace("--", "/", 1) for folder in folders)


def snapshot_folder(model: str, commit: str) -> Path:
    return repository_folder(model) / "snapshots" / commit


def whole_snapshot(model: str) -> Path | None:
    """The snapshot of the main branch if it is whole, or else the newest that is.

    The ref alone is not enough: a download by commit writes none, and any program that fetches one newer file
    moves it.
    """
    repository = repository_folder(model)
    ref = repository / "refs" / "main"
    main = ref.read_text().strip() if ref.is_file() else None
    snapshots = [config.parent for config in repository.glob("snapshots/*/config.json") if config.is_file()]
    snapshots.sort(key=lambda folder: (folder.name == main, folder.stat().st_mtime), reverse=True)
    return next((folder for folder in snapshots if _is_whole(model, folder)), None)


def published_files(model: str, snapshot: Path) -> FileSizes:
    """The listing that the hub's client stores before it downloads a snapshot. Empty if there is none."""
    try:
        files = huggingface_hub.get_cached_repo_tree(model, revision=snapshot.name)
    except CachedRepoTreeNotFoundError:
        return {}
    return {file.path: file.size for file in files}


def matching(files: FileSizes, patterns: Iterable[str]) -> FileSizes:
    """The files that match a pattern. A `*` does not match across folders."""
    return {
        name: size
        for name, size in files.items()
        if any(name.count("/") == pattern.count("/") and fnmatchcase(name, pattern) for pattern in patterns)
    }


def lacking_files(snapshot: Path, files: FileSizes) -> list[str]:
    """The files that are absent or cut short. A text file of another size may be the user's edit."""

    def is_intact(file: Path, size: int) -> bool:
        if not file.is_file():
            return False
        actual = file.stat().st_size
        return actual == size or (actual > 0 and file.suffix != ".safetensors")

    return [name for name, size in files.items() if not is_intact(snapshot / name, size)]


def delete_abandoned_parts(model: str) -> None:
    """A download that is killed leaves its file, and the next one starts another."""
    for part in _partial_downloads(model):
        with contextlib.suppress(TimeoutError), WeakFileLock(_lock_of(part), timeout=_LOCK_SECONDS):
            part.unlink(missing_ok=True)


def is_downloading(model: str) -> bool:
    try:
        for part in _partial_downloads(model):
            with WeakFileLock(_lock_of(part), timeout=_LOCK_SECONDS):
                pass
    except TimeoutError:
        return True
    return False


def stored_files(model: str) -> dict[Path, int]:
    """The size of each file that a repository's links lead to."""
    files = {path.resolve() for path in repository_folder(model).rglob("*") if path.is_file()}
    return {file: file.stat().st_size for file in files}


def delete(model: str) -> int:
    """Delete every revision. Returns the bytes freed, which leave out what another model shares."""
    repository, files = repository_folder(model).resolve(), stored_files(model)
    # `delete_revisions` would skip a damaged repository, and confuse a copied one with its original.
    huggingface_hub.DeleteCacheStrategy(
        expected_freed_size=sum(files.values()),
        repos=frozenset({repository}),
        snapshots=frozenset(),
        refs=frozenset(),
        blobs=frozenset(),
        cache_dir=_root().resolve(),
    ).execute()
    if repository.exists():
        raise MlxserveError(f"Cannot delete all of {repository}. Check who owns it.")
    return sum(size for file, size in files.items() if not file.exists())


def _is_whole(model: str, snapshot: Path) -> bool:
    if missing_weights(snapshot):
        return False
    if files := published_files(model, snapshot):
        return not lacking_files(snapshot, matching(files, NEEDED_FILES))
    has_vocabulary = any(file.is_file() for pattern in VOCABULARIES for file in snapshot.glob(pattern))
    # A drafter uses its target's tokenizer.
    return has_vocabulary or bool(drafter_format(read_json(snapshot / "config.json")))


def _partial_downloads(model: str) -> list[Path]:
    return list(repository_folder(model).glob("blobs/*.incomplete"))


def _lock_of(part: Path) -> Path:
    """The lock that the hub's client holds for as long as it writes that blob."""
    return _root() / ".locks" / part.parents[1].name / f"{part.name.partition('.')[0]}.lock"


def _root() -> Path:
    return Path(huggingface_hub.constants.HF_HUB_CACHE)
