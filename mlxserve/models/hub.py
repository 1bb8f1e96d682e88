"""Hugging Face: finding a model in its cache, and downloading one."""

import logging
from pathlib import Path

import huggingface_hub.constants
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError
from huggingface_hub.utils.tqdm import disable_progress_bars

from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError, first_line
from mlxserve.models.checkpoint import Checkpoint, read_json
from mlxserve.models.drafters.formats import drafter_format
from mlxserve.models.shards import WEIGHTS, missing_weights
from mlxserve.system.host import format_bytes

log = logging.getLogger(__name__)

_MODEL_FILES = [WEIGHTS, "*.json", "*.jinja", "*.txt", "*.tiktoken", "tokenizer.model", "tiktoken.model"]
_DOWNLOADING = ".mlxserve-downloading"


def obtain(model: str, *, with_code: bool = False) -> Checkpoint:
    """A folder or a hub id, downloaded only if it is not here already."""
    local = find_local(model)
    if local and not (with_code and _needs_code(local) and not Path(model).expanduser().exists()):
        return local
    patterns = [*_MODEL_FILES, "*.py"] if with_code else _MODEL_FILES
    try:
        with disable_progress_bars():
            files = huggingface_hub.snapshot_download(model, allow_patterns=patterns, dry_run=True)
        if not any(Path(file.filename).match(WEIGHTS) for file in files):
            raise MlxserveError(f"{model} has no {WEIGHTS} files, so MLX cannot load it.")
        size = sum(file.file_size or 0 for file in files if file.will_download)
        log.info("Downloading %s (%s)", model, format_bytes(size))
        # The hub's cache cannot tell an interrupted download from a whole one.
        unfinished = _hub_folder(model) / _DOWNLOADING
        unfinished.parent.mkdir(parents=True, exist_ok=True)
        unfinished.touch()
        if with_code and drafter_format(fetch_config(model)):
            patterns = _MODEL_FILES
        folder = huggingface_hub.snapshot_download(model, allow_patterns=patterns)
        unfinished.unlink(missing_ok=True)
    except MlxserveError:
        raise
    except Exception as error:
        response = error if isinstance(error, HfHubHTTPError) else error.__cause__
        status = getattr(getattr(response, "response", None), "status_code", None)
        cause = (
            "it does not exist or needs `hf auth login`" if status in (401, 403, 404) else first_line(error)
        )
        raise MlxserveError(f"{model} is not a folder, and cannot be downloaded: {cause}.") from error
    return Checkpoint.read(model, Path(folder))


def find_local(model: str, *, as_hub_id: bool = False) -> Checkpoint | None:
    """None means a hub id that is not wholly downloaded. Nothing here uses the network."""
    path = Path(model).expanduser()
    if path.exists() and not as_hub_id:
        return Checkpoint.read(path.resolve().name, path.absolute())
    if path.is_absolute():
        raise MlxserveError(f"There is no folder {model}. If it is on another disk, is that mounted?")
    try:
        config = huggingface_hub.hf_hub_download(model, "config.json", local_files_only=True)
    except HFValidationError:
        raise MlxserveError(f"{model} is neither a folder nor a Hugging Face id (publisher/name).") from None
    except LocalEntryNotFoundError:
        return None
    folder = Path(config).parent
    unfinished = (_hub_folder(model) / _DOWNLOADING).exists()
    if unfinished or missing_weights(folder):
        return None
    # A drafter uses its target's tokenizer.
    is_whole = any(folder.glob("tokenizer*")) or drafter_format(read_json(Path(config)))
    return Checkpoint.read(model, folder) if is_whole else None


def revision_of(checkpoint: Checkpoint) -> str | None:
    """The commit that was downloaded. None for a folder outside the hub's cache."""
    snapshots = _hub_folder(checkpoint.name) / "snapshots"
    return checkpoint.folder.name if checkpoint.folder.parent.resolve() == snapshots.resolve() else None


def has_file(model: str, name: str, revision: str | None = None) -> bool:
    return huggingface_hub.file_exists(model, name, revision=revision)


def fetch_file(model: str, name: str, revision: str | None = None) -> Path:
    return Path(huggingface_hub.hf_hub_download(model, name, revision=revision))


def fetch_config(model: str) -> Json:
    with disable_progress_bars():
        return read_json(fetch_file(model, "config.json"))


def _needs_code(checkpoint: Checkpoint) -> bool:
    """We never run the code that comes with a drafter."""
    return checkpoint.lacks_code and not drafter_format(checkpoint.config)


def _hub_folder(model: str) -> Path:
    return Path(huggingface_hub.constants.HF_HUB_CACHE) / f"models--{model.replace('/', '--')}"
