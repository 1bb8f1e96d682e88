"""Whether a checkpoint embeds or reranks. Its model type cannot say: Qwen3 does both, and chats too."""

from mlxserve.core.encoders import EncoderTask
from mlxserve.models.checkpoint import Checkpoint, read_json

_BARE_ENCODERS = frozenset({
    "BertModel", "XLMRobertaModel", "ModernBertModel", "Qwen3Model", "NomicBertModel", "MPNetModel",
    "RobertaModel", "DistilBertModel",
})  # fmt: skip


def is_classifier(checkpoint: Checkpoint) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in _architectures(checkpoint))


def num_labels(checkpoint: Checkpoint) -> int:
    labels = checkpoint.config.get("id2label")
    return len(labels) if isinstance(labels, dict) else checkpoint.config.get("num_labels", 1)


def task_in_files(checkpoint: Checkpoint) -> EncoderTask | None:
    """None for a model whose files do not show it to be an encoder."""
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
