"""Hugging Face: finding a model by its id, and downloading one."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError, HfUriError, HFValidationError, OfflineModeIsEnabled
from huggingface_hub.utils import httpx, validate_repo_id  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import disable_progress_bars

from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError, first_line
from mlxserve.models import hub_cache
from mlxserve.models.checkpoint import Checkpoint, read_json
from mlxserve.models.drafters.formats import drafter_format
from mlxserve.models.hub_cache import FileSizes, lacking_files, matching
from mlxserve.models.shards import WEIGHTS
from mlxserve.system.host import format_bytes

log = logging.getLogger(__name__)

CODE = "*.py"
_MODEL_FILES = (*hub_cache.NEEDED_FILES, "*.json", "*.jsonl", "*.jinja", "*.txt")


@dataclass(frozen=True)
class Listing:
    """A repository's main branch, as the hub has it now."""

    model: str
    commit: str
    files: FileSizes

    @property
    def snapshot(self) -> Path:
        return hub_cache.snapshot_folder(self.model, self.commit)


def id_from_url(name: str) -> str:
    """The id in a pasted address. Any other name is returned as it is."""
    if "://" not in name and not name.startswith(("huggingface.co/", "hf.co/")):
        return name
    try:
        uri = huggingface_hub.parse_hf_uri(name, endpoint=huggingface_hub.constants.ENDPOINT)
    except HfUriError:
        uri = None
    if not uri or uri.type != "model":
        raise MlxserveError(f"{name} is not a model's page, such as https://huggingface.co/publisher/name.")
    if uri.revision not in (None, "main"):
        raise MlxserveError(
            f"{name} names a revision, and mlxserve downloads the main branch. Give {uri.id} for that, "
            f"or run: hf download {uri.id} --revision {uri.revision}"
        )
    return uri.id


def obtain(model: str, *, with_code: bool = False) -> Checkpoint:
    """A folder or a hub id, downloaded only if it is not here already."""
    local = find_local(model)
    if local and not (with_code and _needs_code(local)):
        return local
    return download(fetch_listing(model), with_code=with_code)


def find_local(model: str, *, as_hub_id: bool = False) -> Checkpoint | None:
    """None means a hub id that is not wholly downloaded. Nothing here uses the network."""
    path = Path(model).expanduser()
    if path.exists() and not as_hub_id:
        return Checkpoint.read(path.resolve().name, path.absolute())
    if path.is_absolute():
        raise MlxserveError(f"There is no folder {model}. If it is on another disk, is that mounted?")
    try:
        validate_repo_id(model)
    except HFValidationError:
        raise MlxserveError(f"{model} is neither a folder nor a Hugging Face id (publisher/name).") from None
    snapshot = hub_cache.whole_snapshot(model)
    return Checkpoint.read(model, snapshot) if snapshot else None


def fetch_listing(model: str) -> Listing:
    """Raises for a repository that holds nothing that MLX loads."""
    with explaining_failure(model):
        commit = str(huggingface_hub.model_info(model).sha)
        entries = huggingface_hub.list_repo_tree(model, revision=commit, recursive=True)
        files = {file.path: file.size for file in entries if isinstance(file, huggingface_hub.RepoFile)}
    if not matching(files, [WEIGHTS]):
        if any(name.endswith(".gguf") for name in files):
            raise MlxserveError(
                f"{model} has only GGUF weights, which are for llama.cpp and Ollama. "
                "Look for an MLX conversion of it, such as mlx-community's."
            )
        raise MlxserveError(f"{model} has no {WEIGHTS} files, so MLX cannot load it.")
    if "config.json" not in files:
        raise MlxserveError(f"{model} has no config.json, so MLX cannot load it.")
    return Listing(model, commit, files)


def download(listing: Listing, *, with_code: bool = False) -> Checkpoint:
    """Fetch what is absent or damaged. Other snapshots stay, so an interrupted update loses nothing."""
    model = listing.model
    with explaining_failure(model):
        hub_cache.delete_abandoned_parts(model)
        with_code = with_code and not drafter_format(fetch_config(model))
        patterns = [*_MODEL_FILES, CODE] if with_code else list(_MODEL_FILES)
        if lacking := lacking_files(listing.snapshot, matching(listing.files, patterns)):
            size = sum(listing.files[name] for name in lacking)
            log.info("Downloading %s (%s)", model, format_bytes(size))
        with contextlib.nullcontext() if lacking else disable_progress_bars():
            snapshot = Path(huggingface_hub.snapshot_download(model, allow_patterns=patterns))
        # The hub's client assumes that any existing file is whole, and returns a partial snapshot if it
        # loses the connection. So the sizes are checked here.
        files = hub_cache.published_files(model, snapshot) or listing.files
        present = {name: size for name, size in files.items() if (snapshot / name).exists()}
        for name in lacking_files(snapshot, matching(files, patterns) | present):
            log.info("Downloading %s again, since it is damaged", name)
            huggingface_hub.hf_hub_download(model, name, revision=snapshot.name, force_download=True)
        hub_cache.clear_old_marker(model)
        hub_cache.delete_abandoned_parts(model)
    return Checkpoint.read(model, hub_cache.snapshot_folder(model, snapshot.name))


@contextlib.contextmanager
def explaining_failure(model: str) -> Iterator[None]:
    try:
        yield
    except MlxserveError:
        raise
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise MlxserveError(f"{model} cannot be downloaded: {_cause(error)}.") from error


def revision_of(checkpoint: Checkpoint) -> str | None:
    """The commit that was downloaded. None for a folder outside the hub's cache."""
    snapshots = hub_cache.repository_folder(checkpoint.name) / "snapshots"
    return checkpoint.folder.name if checkpoint.folder.parent.resolve() == snapshots.resolve() else None


def has_file(model: str, name: str, revision: str | None = None) -> bool:
    return huggingface_hub.file_exists(model, name, revision=revision)


def fetch_file(model: str, name: str, revision: str | None = None) -> Path:
    return Path(huggingface_hub.hf_hub_download(model, name, revision=revision))


def fetch_config(model: str) -> Json:
    """Download only the config. It is kept out of the cache, since the model may never be downloaded."""
    with tempfile.TemporaryDirectory() as scratch, disable_progress_bars():
        return read_json(Path(huggingface_hub.hf_hub_download(model, "config.json", cache_dir=scratch)))


def _needs_code(checkpoint: Checkpoint) -> bool:
    """We never run the code that comes with a drafter."""
    if not revision_of(checkpoint) or drafter_format(checkpoint.config):
        return False
    code = matching(hub_cache.published_files(checkpoint.name, checkpoint.folder), [CODE])
    has_only_some = 0 < len(lacking_files(checkpoint.folder, code)) < len(code)
    return checkpoint.lacks_code or has_only_some


def _cause(error: BaseException) -> str:
    for failure in (error, error.__cause__):
        if isinstance(failure, OfflineModeIsEnabled):
            return "the Hugging Face hub cannot be reached, since HF_HUB_OFFLINE is set"
        if isinstance(failure, httpx.TransportError):
            return f"the Hugging Face hub cannot be reached ({first_line(failure)})"
        if isinstance(failure, HfHubHTTPError) and failure.response.status_code in (401, 403, 404):
            return "it is not a folder, and on the hub it does not exist or needs `hf auth login`"
    return first_line(error).removesuffix(".")
