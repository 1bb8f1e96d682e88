"""How many tokens a model's context holds."""

from functools import cache

from mlxserve.config.settings import Settings
from mlxserve.core.limits import MAX_COUNT
from mlxserve.core.request import Json
from mlxserve.models.checkpoint import Checkpoint

_LENGTH_KEYS = (
    "max_position_embeddings",
    "max_sequence_length",
    "max_seq_len",
    "seq_length",
    "n_positions",
    "model_max_length",
)
_UNSTATED_LENGTH = 32768


def context_length(checkpoint: Checkpoint, settings: Settings) -> int:
    """`--context-size` cannot lengthen a context that the model states: past it, models write nonsense."""
    stated = stated_length(checkpoint.text_config)
    if settings.context_size:
        return min(settings.context_size, stated or settings.context_size)
    return stated or _default_length(str(checkpoint.text_config.get("model_type")))


def stated_length(config: Json) -> int | None:
    plain = next((config[key] for key in _LENGTH_KEYS if isinstance(config.get(key), int | float)), 0)
    return max(int(min(MAX_COUNT, plain)), _yarn_length(config)) or None


def _yarn_length(config: Json) -> int:
    """Model cards tell people to add YaRN scaling without raising the stated length, so work it out."""
    rope: Json = config.get("rope_scaling") or config.get("rope_parameters") or {}
    match rope:
        case {
            "factor": int() | float() as factor,
            "original_max_position_embeddings": int() | float() as original,
        }:
            is_yarn = "yarn" in str(rope.get("type") or rope.get("rope_type"))
            return int(factor * original) if is_yarn else 0
    return 0


@cache
def _default_length(model_type: str) -> int:
    """A config may leave out what equals transformers' default for its type, as Gemma 3's does."""
    from transformers import CONFIG_MAPPING

    if model_type not in CONFIG_MAPPING:
        return _UNSTATED_LENGTH
    defaults = CONFIG_MAPPING[model_type]().get_text_config().to_dict()
    return max(stated_length(defaults) or 0, _UNSTATED_LENGTH)
