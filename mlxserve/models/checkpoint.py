"""What a model's files say without loading it."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from mlxserve.core.request import Json, Sampling
from mlxserve.errors import MlxserveError, UnsupportedModel, first_line
from mlxserve.models import shards
from mlxserve.models.files import FileSet
from mlxserve.models.tensorfile import TensorLocation, locate_tensors

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapters.safetensors"
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
_UNSTATED_TEMPERATURE = 0.7


@dataclass(frozen=True)
class Adapter:
    """A fine-tune as mlx_lm.lora saves it."""

    folder: Path
    base_name: str

    @property
    def files(self) -> list[Path]:
        return [self.folder / ADAPTER_CONFIG, self.folder / ADAPTER_WEIGHTS]


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str
    folder: Path
    config: Json
    generation_config: Json
    weight_files: list[Path]
    size: int
    modified: float
    files: FileSet
    adapter: Adapter | None = None
    """With one, all else but the name is its base model's."""
    tower_files: tuple[Path, ...] = ()
    """The files that a vision tower has to itself. They may be absent, since text needs none of them."""

    @classmethod
    def read(cls, name: str, folder: Path) -> "Checkpoint":
        files, weights = FileSet.beside_the_weights(folder), shards.weight_files(folder)
        files |= FileSet.of(weights)
        if not (folder / "config.json").is_file():
            raise MlxserveError(f"{folder} is not a model folder: it has no config.json.")
        if missing := shards.missing_weights(folder):
            raise MlxserveError(f"{folder} lacks its weights: {missing} is missing.")
        config = read_json(folder / "config.json")
        if not isinstance(config.get("text_config") or {}, dict):
            raise UnsupportedModel(f"Cannot read {folder / 'config.json'}: text_config is not a JSON object.")
        statuses = [file.stat() for file in weights]
        size, modified = sum(file.st_size for file in statuses), max(file.st_mtime for file in statuses)
        named = {
            folder / each for each in shards.tower_names(folder, config) if shards.is_weights_within(each)
        }
        tower = FileSet.of(sorted(named.difference(weights)))
        size += sum(stamp.size for stamp in tower.stamps.values() if stamp)
        generation_config = read_json(folder / "generation_config.json")
        return cls(
            name, folder, config, generation_config, weights, size, modified, files | tower,
            tower_files=tuple(tower.stamps),
        )  # fmt: skip

    def with_adapter(self, folder: Path, name: str) -> "Checkpoint":
        adapter = Adapter(folder, self.name)
        if self.adapter:
            raise UnsupportedModel(f"{self.name} is an adapter already, so it cannot take {folder} too.")
        if missing := next((file for file in adapter.files if not file.is_file()), None):
            raise UnsupportedModel(
                f"{folder} is not an adapter that mlx_lm.lora saved: it has no {missing.name}."
            )
        return replace(self, name=name, adapter=adapter, files=self.files | FileSet.of(adapter.files))

    @property
    def text_config(self) -> Json:
        """A multimodal checkpoint keeps its language model's settings one level down."""
        return self.config | (self.config.get("text_config") or {})

    @property
    def family(self) -> str:
        """The model type, without the suffixes that only say whether it takes pictures and sound."""
        return str(self.config.get("model_type")).removesuffix("_text").removesuffix("_unified")

    @property
    def stop_tokens(self) -> set[int]:
        found: set[int] = set()
        for source in (self.config, self.text_config, self.generation_config):
            ids = source.get("eos_token_id")
            found.update([ids] if isinstance(ids, int) else ids or [])
        return found

    @property
    def template_text(self) -> str:
        """Every chat template in the files, or the name of one of mlx-lm's, joined into a text to search."""
        tokenizer = read_json(self.folder / "tokenizer_config.json")
        texts = [str(tokenizer.get(key) or "") for key in ("chat_template", "chat_template_type")]
        files = (self.folder / name for name in _TEMPLATE_FILES)
        return "".join([*texts, *(file.read_text("utf-8", "replace") for file in files if file.is_file())])

    @property
    def lacks_code(self) -> bool:
        """Whether it needs Python files that are absent. They are downloaded only once they are trusted."""
        tokenizer = read_json(self.folder / "tokenizer_config.json")
        wanted = self.config.get("model_file") or tokenizer.get("auto_map")
        return bool(wanted) and not any(self.folder.glob("*.py"))

    def check_weights(self) -> None:
        for path in self.weight_files:
            tensors_in(path)

    @property
    def default_sampling(self) -> Sampling:
        stated = self.generation_config
        temperature = 0.0 if stated.get("do_sample") is False else stated.get("temperature")
        names = ("top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
        return Sampling(
            temperature=_UNSTATED_TEMPERATURE if temperature is None else temperature,
            top_k=None if stated.get("top_k") is None else int(stated["top_k"]),
            **{name: stated.get(name) for name in names},
        )


def tensors_in(path: Path) -> dict[str, TensorLocation]:
    """Raises an error for the user, which names the file, if it is damaged."""
    try:
        return locate_tensors(path)
    except (OSError, ValueError) as error:
        raise MlxserveError(f"Cannot read {path}: {first_line(error)}.") from None


def read_json(file: Path) -> Json:
    if not file.exists():
        return {}
    if not isinstance(content := read_any_json(file), dict):
        raise UnsupportedModel(f"Cannot read {file}: it is not a JSON object.")
    return content


def read_any_json(file: Path) -> object:
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise UnsupportedModel(f"Cannot read {file}: {error}") from error
