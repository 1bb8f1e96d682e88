"""What a model's files say without loading it."""

import json
import operator
from dataclasses import dataclass
from pathlib import Path

from mlxserve.core.request import Json, Sampling
from mlxserve.errors import MlxserveError, RequestError, first_line
from mlxserve.models.shards import WEIGHTS, missing_weights
from mlxserve.models.tensorfile import TensorLocation, locate_tensors

_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
_UNSTATED_TEMPERATURE = 0.7


class DamagedConfig(RequestError):
    """One of a model's JSON files cannot be used. Clients retry a server error, so this is a refusal."""

    def __init__(self, message: str) -> None:
        super().__init__(message, param="model", code="unsupported_model")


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
        if missing := missing_weights(folder):
            raise MlxserveError(f"{folder} lacks its weights: {missing} is missing.")
        config = read_json(folder / "config.json")
        if not isinstance(config.get("text_config") or {}, dict):
            raise DamagedConfig(f"Cannot read {folder / 'config.json'}: text_config is not a JSON object.")
        weights = [file.stat() for file in folder.glob(WEIGHTS) if file.is_file()]
        size, modified = sum(file.st_size for file in weights), max(file.st_mtime for file in weights)
        return cls(name, folder, config, read_json(folder / "generation_config.json"), size, modified)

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
    def has_chat_template(self) -> bool:
        return bool(self.template_text)

    @property
    def template_text(self) -> str:
        """Every chat template in the files, or the name of one of mlx-lm's, joined into a text to search."""
        tokenizer = read_json(self.folder / "tokenizer_config.json")
        texts = [str(tokenizer.get(key) or "") for key in ("chat_template", "chat_template_type")]
        files = (self.folder / name for name in _TEMPLATE_FILES)
        return "".join([*texts, *(file.read_text("utf-8", "replace") for file in files if file.is_file())])

    def has_same_files(self, other: "Checkpoint") -> bool:
        facts = operator.attrgetter("folder", "config", "size", "modified")
        return facts(self) == facts(other)

    @property
    def lacks_code(self) -> bool:
        """Whether it needs Python files that are absent. They are downloaded only once they are trusted."""
        tokenizer = read_json(self.folder / "tokenizer_config.json")
        wanted = self.config.get("model_file") or tokenizer.get("auto_map")
        return bool(wanted) and not any(self.folder.glob("*.py"))

    @property
    def weight_files(self) -> list[Path]:
        return sorted(self.folder.glob(WEIGHTS))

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
        raise DamagedConfig(f"Cannot read {file}: it is not a JSON object.")
    return content


def read_any_json(file: Path) -> object:
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise DamagedConfig(f"Cannot read {file}: {error}") from error
