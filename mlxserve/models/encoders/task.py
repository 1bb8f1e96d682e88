"""Whether a checkpoint embeds or reranks. Its model type cannot say: Qwen3 does both, and chats too."""

from pathlib import Path

from mlxserve.config.settings import Settings
from mlxserve.core.encoders import ENCODER_TASKS, EncoderTask
from mlxserve.models.checkpoint import Checkpoint, read_json
from mlxserve.models.names import may_stand_for

_BARE_ENCODERS = frozenset({
    "BertModel", "XLMRobertaModel", "ModernBertModel", "Qwen3Model", "NomicBertModel", "MPNetModel",
    "RobertaModel", "DistilBertModel",
})  # fmt: skip


def task_of(checkpoint: Checkpoint, settings: Settings) -> EncoderTask | None:
    """Returns None for a model that is no encoder. A setting decides only where the files do not."""
    named = (task for task in ENCODER_TASKS if _is_named(checkpoint, settings.encoder_for(task)))
    in_section: EncoderTask | None = settings.per_model.get(checkpoint.name, {}).get("task")
    return _task_in_files(checkpoint) or in_section or next(named, None)


def is_classifier(checkpoint: Checkpoint) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in _architectures(checkpoint))


def num_labels(checkpoint: Checkpoint) -> int:
    labels = checkpoint.config.get("id2label")
    return len(labels) if isinstance(labels, dict) else checkpoint.config.get("num_labels", 1)


def _task_in_files(checkpoint: Checkpoint) -> EncoderTask | None:
    folder, config = checkpoint.folder, checkpoint.config
    if is_classifier(checkpoint):
        return "rerank" if num_labels(checkpoint) == 1 else None
    if read_json(folder / "config_sentence_transformers.json").get("model_type") == "CrossEncoder":
        return "rerank"
    is_gemma = config.get("model_type") == "gemma3_text"
    is_embedding_gemma = is_gemma and config.get("use_bidirectional_attention")
    has_pooling = (folder / "modules.json").exists() or (folder / "1_Pooling").is_dir()
    if has_pooling or is_embedding_gemma or _BARE_ENCODERS.intersection(_architectures(checkpoint)):
        return "embedding"
    return None


def _architectures(checkpoint: Checkpoint) -> list[str]:
    names = checkpoint.config.get("architectures")
    return list(map(str, names)) if isinstance(names, list) else []


def _is_named(checkpoint: Checkpoint, typed: str | None) -> bool:
    if not typed:
        return False
    if (path := Path(typed).expanduser()).is_dir():
        return path.resolve() == checkpoint.folder.resolve()
    return may_stand_for(typed, checkpoint.name)
