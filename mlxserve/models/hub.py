"""Hugging Face: finding a model by its id, and downloading one."""

import contextlib
import glob
import logging
import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError, HfUriError, HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import disable_progress_bars

from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError
from mlxserve.models import hub_cache
from mlxserve.models.checkpoint import Checkpoint, read_json
from mlxserve.models.drafters.formats import drafter_format
from mlxserve.models.files import CODE, NEEDED_FILES
from mlxserve.models.hub_cache import FileSizes, lacking_files, matching
from mlxserve.models.hub_errors import ask_hub
from mlxserve.models.hub_search import not_an_id
from mlxserve.models.shards import WEIGHTS
from mlxserve.system.host import format_bytes

log = logging.getLogger(__name__)

_MODEL_FILES = (*NEEDED_FILES, "*.json", "*.jsonl", "*.jinja", "*.txt")


@dataclass(frozen=True)
class Listing:
    """A repository's main branch, as the hub has it now."""

    model: str
    commit: str
    files: FileSizes
    revision: str
    """What to ask the hub for: the commit, or the branch if it is a mirror that knows no commits."""

    @property
    def snapshot(self) -> Path:
        return hub_cache.snapshot_folder(self.model, self.commit)

    def tower_files(self, checkpoint: Checkpoint) -> FileSizes:
        """Those of a vision tower's own files that the repository has."""
        names = (file.relative_to(checkpoint.folder).as_posix() for file in checkpoint.tower_files)
        return {name: self.files[name] for name in names if name in self.files}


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


def check_id(model: str) -> None:
    try:
        validate_repo_id(model)
    except HFValidationError:
        raise MlxserveError(
            f"{model} is neither a model here, a folder nor a Hugging Face id (publisher/name). "
            f"To look for it on the hub, run: mlxserve pull {shlex.quote(model)}"
        ) from None


def only_gguf(model: str) -> MlxserveError:
    return MlxserveError(
        f"{model} has only GGUF weights, which are for llama.cpp and Ollama. "
        "Look for an MLX conversion of it, such as mlx-community's."
    )


def obtain(model: str, *, with_code: bool = False) -> Checkpoint:
    """The model with this id, downloaded only if it is not here already."""
    snapshot = hub_cache.whole_snapshot(model)
    local = Checkpoint.read(model, snapshot) if snapshot else None
    if local and not (with_code and _needs_code(local)):
        return local
    return download(fetch_listing(model), with_code=with_code)


def fetch_listing(model: str) -> Listing:
    """Raises for a repository that holds nothing that MLX loads."""
    if "/" not in model:
        raise not_an_id(model)
    check_id(model)
    listing = ask_hub(model, lambda: _list_files(model))
    files = listing.files
    if not matching(files, [WEIGHTS]):
        if any(name.endswith(".gguf") for name in files):
            raise only_gguf(model)
        raise MlxserveError(f"{model} has no {WEIGHTS} files, so MLX cannot load it.")
    if "config.json" not in files:
        raise MlxserveError(f"{model} has no config.json, so MLX cannot load it.")
    return listing


def download(listing: Listing, *, with_code: bool = False) -> Checkpoint:
    """Fetch what is absent or damaged. Other snapshots stay, so an interrupted update loses nothing."""
    model = listing.model
    hub_cache.delete_abandoned_parts(model)
    with_code = with_code and not drafter_format(fetch_config(model))
    _download_matching(listing, [*_MODEL_FILES, CODE] if with_code else list(_MODEL_FILES))
    # Only the config and the index say where a tower is, so it comes after them.
    if tower := listing.tower_files(Checkpoint.read(model, listing.snapshot)):
        _download_matching(listing, list(map(glob.escape, tower)))
    hub_cache.delete_abandoned_parts(model)
    return Checkpoint.read(model, listing.snapshot)


def _download_matching(listing: Listing, patterns: list[str]) -> None:
    model = listing.model
    if lacking := lacking_files(listing.snapshot, matching(listing.files, patterns)):
        log.info("Downloading %s (%s)", model, format_bytes(sum(listing.files[name] for name in lacking)))
    with contextlib.nullcontext() if lacking else disable_progress_bars():
        ask_hub(model, lambda: _complete_snapshot(listing, patterns))


def _list_files(model: str) -> Listing:
    def files_at(revision: str) -> FileSizes:
        entries = huggingface_hub.list_repo_tree(model, revision=revision, recursive=True)
        return {file.path: file.size for file in entries if isinstance(file, huggingface_hub.RepoFile)}

    commit = str(huggingface_hub.model_info(model).sha)
    try:
        return Listing(model, commit, files_at(commit), commit)
    except HfHubHTTPError as error:
        if error.response.status_code != 404:
            raise
    return Listing(model, commit, files_at("main"), "main")


def _complete_snapshot(listing: Listing, patterns: list[str]) -> None:
    model, snapshot = listing.model, listing.snapshot
    # snapshot_download needs a hub that knows commits. From other mirrors, all files come one by one below.
    if listing.revision == listing.commit:
        huggingface_hub.snapshot_download(model, allow_patterns=patterns)
    # The hub's client assumes that any existing file is whole, and returns a partial snapshot if it loses the
    # connection. So the sizes are checked here. The config comes last, since it marks a snapshot as a model.
    present = {name: size for name, size in listing.files.items() if (snapshot / name).exists()}
    lacking = lacking_files(snapshot, matching(listing.files, patterns) | present)
    for name in sorted(lacking, key=lambda name: name == "config.json"):
        if is_damaged := name in present:
            log.info("Downloading %s again, since it is damaged", name)
        file = huggingface_hub.hf_hub_download(
            model, name, revision=listing.revision, force_download=is_damaged
        )
        if listing.commit not in Path(file).parts:
            raise MlxserveError(f"{model} was updated on the hub during its download. Try again.")


def revision_of(checkpoint: Checkpoint) -> str | None:
    """The commit that was downloaded. None for a folder outside the hub's cache."""
    snapshots = hub_cache.repository_folder(checkpoint.name) / "snapshots"
    return checkpoint.folder.name if checkpoint.folder.parent.resolve() == snapshots.resolve() else None


def has_file(model: str, name: str, revision: str | None = None) -> bool:
    return ask_hub(model, lambda: huggingface_hub.file_exists(model, name, revision=revision))


def fetch_file(model: str, name: str, revision: str | None = None) -> Path:
    return Path(ask_hub(model, lambda: huggingface_hub.hf_hub_download(model, name, revision=revision)))


def fetch_config(model: str) -> Json:
    """Download only the config. It is kept out of the cache, since the model may never be downloaded."""
    with tempfile.TemporaryDirectory() as scratch, disable_progress_bars():
        file = ask_hub(
            model, lambda: huggingface_hub.hf_hub_download(model, "config.json", cache_dir=scratch)
        )
        return read_json(Path(file))


def _needs_code(checkpoint: Checkpoint) -> bool:
    """We never run the code that comes with a drafter."""
    if not revision_of(checkpoint) or drafter_format(checkpoint.config):
        return False
    code = matching(hub_cache.published_files(checkpoint.name, checkpoint.folder), [CODE])
    has_only_some = 0 < len(lacking_files(checkpoint.folder, code)) < len(code)
    return checkpoint.lacks_code or has_only_some
