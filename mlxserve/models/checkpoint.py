"""Finding a model's files, and what they say without loading it."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub.constants
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError
from huggingface_hub.utils.tqdm import disable_progress_bars

from mlxserve.core.request import Json, Sampling
from mlxserve.errors import MlxserveError, first_line
from mlxserve.system.host import format_bytes

log = logging.getLogger(__name__)

_WEIGHTS = "model*.safetensors"
_MODEL_FILES = [_WEIGHTS, "*.json", "*.jinja", "*.txt", "*.tiktoken", "tokenizer.model", "tiktoken.model"]
_CONTEXT_KEYS = ("max_position_embeddings", "max_sequence_length", "max_seq_len", "seq_length", "n_positions")
_UNSTATED_CONTEXT = 32768
_UNSTATED_TEMPERATURE = 0.7
_DOWNLOADING = ".mlxserve-downloading"


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str
    folder: Path
    config: Json
    generation_config: Json
    size: int
    modified: float

    @classmethod
    def read(cls, name: str, folder: Path) -> "Checkpoint":
        if not (folder / "config.json").is_file():
            raise MlxserveError(f"{folder} is not a model folder: it has no config.json.")
        if missing := _missing_weights(folder):
            raise MlxserveError(f"{folder} lacks its weights: {missing} is missing.")
        config = _read_json(folder / "config.json")
        weights = [file.stat() for file in folder.glob(_WEIGHTS) if file.is_file()]
        size, modified = sum(file.st_size for file in weights), max(file.st_mtime for file in weights)
        return cls(name, folder, config, _read_json(folder / "generation_config.json"), size, modified)

    @property
    def text_config(self) -> Json:
        """A multimodal checkpoint keeps its language model's settings one level down."""
        return self.config | (self.config.get("text_config") or {})

    @property
    def context_length(self) -> int:
        stated = (self.text_config.get(key) for key in _CONTEXT_KEYS)
        return next((length for length in stated if isinstance(length, int)), _UNSTATED_CONTEXT)

    @property
    def stop_tokens(self) -> set[int]:
        found: set[int] = set()
        for source in (self.config, self.text_config, self.generation_config):
            ids = source.get("eos_token_id")
            found.update([ids] if isinstance(ids, int) else ids or [])
        return found

    @property
    def has_chat_template(self) -> bool:
        tokenizer = _read_json(self.folder / "tokenizer_config.json")
        is_stated = tokenizer.get("chat_template") or tokenizer.get("chat_template_type")
        return bool(is_stated) or (self.folder / "chat_template.jinja").exists()

    def is_unchanged(self) -> bool:
        try:
            now = Checkpoint.read(self.name, self.folder)
        except (MlxserveError, OSError):
            return False
        return (now.config, now.size, now.modified) == (self.config, self.size, self.modified)

    @property
    def lacks_code(self) -> bool:
        """Code is downloaded only once it is trusted."""
        tokenizer = _read_json(self.folder / "tokenizer_config.json")
        wanted = self.config.get("model_file") or tokenizer.get("auto_map")
        return bool(wanted) and not any(self.folder.glob("*.py"))

    @property
    def weight_files(self) -> list[Path]:
        return sorted(self.folder.glob(_WEIGHTS))

    @property
    def default_sampling(self) -> Sampling:
        stated = self.generation_config
        temperature = 0.0 if stated.get("do_sample") is False else stated.get("temperature")
        names = ("top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
        return Sampling(
            temperature=_UNSTATED_TEMPERATURE if temperature is None else temperature,
            **{name: stated.get(name) for name in names},
        )


def obtain(model: str, *, with_code: bool = False) -> Checkpoint:
    """A folder or a hub id, downloaded only if it is not here already."""
    local = find_local(model)
    if local and not (with_code and local.lacks_code and not Path(model).expanduser().exists()):
        return local
    patterns = [*_MODEL_FILES, "*.py"] if with_code else _MODEL_FILES
    try:
        with disable_progress_bars():
            files = huggingface_hub.snapshot_download(model, allow_patterns=patterns, dry_run=True)
        if not any(Path(file.filename).match(_WEIGHTS) for file in files):
            raise MlxserveError(f"{model} has no {_WEIGHTS} files, so MLX cannot load it.")
        size = sum(file.file_size or 0 for file in files if file.will_download)
        log.info("Downloading %s (%s)", model, format_bytes(size))
        # The hub's cache cannot tell an interrupted download from a whole one.
        unfinished = _hub_folder(model) / _DOWNLOADING
        unfinished.parent.mkdir(parents=True, exist_ok=True)
        unfinished.touch()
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
    if unfinished or _missing_weights(folder) or not any(folder.glob("tokenizer*")):
        return None
    return Checkpoint.read(model, folder)


def _hub_folder(model: str) -> Path:
    return Path(huggingface_hub.constants.HF_HUB_CACHE) / f"models--{model.replace('/', '--')}"


def _missing_weights(folder: Path) -> str | None:
    """Shards are counted by their names, because converted models often keep a stale index file."""
    present = {file.name for file in folder.glob(_WEIGHTS) if file.is_file()}
    if not present:
        return "model.safetensors"
    for name in present:
        first, _, total = name.removesuffix(".safetensors").rpartition("-of-")
        stem, _, number = first.rpartition("-")
        if total.isdigit() and number.isdigit():
            shards = (f"{stem}-{n:0{len(number)}}-of-{total}.safetensors" for n in range(1, int(total) + 1))
            numbered_from_zero = f"{stem}-{0:0{len(number)}}-of-{total}.safetensors" in present
            absent = [shard for shard in shards if shard not in present]
            return absent[0] if absent and not (numbered_from_zero and len(present) >= int(total)) else None
    return None


def _read_json(file: Path) -> Json:
    if not file.exists():
        return {}
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise MlxserveError(f"Cannot read {file}: {error}") from error
    if not isinstance(content, dict):
        raise MlxserveError(f"Cannot read {file}: it is not a JSON object.")
    return content
