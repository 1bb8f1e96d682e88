"""What a client asks of an embedding or reranking model, whichever API it came through, and what it gets."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

EncoderTask = Literal["embedding", "rerank"]
Task = Literal["chat", "base", "embedding", "rerank"]
"""What a model is for. A base model has no chat template, so it only continues a text."""
Pooling = Literal["cls", "mean", "max", "lasttoken"]

ENCODER_TASKS: tuple[EncoderTask, ...] = ("embedding", "rerank")
TASK_NAMES: dict[Task, str] = {
    "chat": "a chat model",
    "base": "a base model",
    "embedding": "an embedding model",
    "rerank": "a reranking model",
}
SUGGESTED_MODELS: dict[Task, str] = {
    "embedding": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
_ROUTES: dict[Task, str] = {
    "chat": "/v1/chat/completions",
    "base": "/v1/completions",
    "embedding": "/v1/embeddings and /api/embed",
    "rerank": "/v1/rerank",
}


@dataclass(frozen=True)
class EncodeRequest:
    task: EncoderTask
    model: str | None
    texts: tuple[str, ...] = ()
    """The texts to embed, or the documents to rerank. If there are none, the model is only loaded."""
    query: str = ""
    may_cut: bool = True
    """Whether a text that is too long is truncated. If not, the request is refused."""
    max_tokens: int | None = None
    """The most tokens that are read of a document to rerank."""
    least_dimensions: int = 0
    """The request is refused if the model's vectors have fewer dimensions than this."""
    param: str = "input"
    """The request field that holds the texts, which error messages name."""
    keep_alive: float | None = None


@dataclass(frozen=True)
class Encoded:
    model: str
    values: np.ndarray
    """For each text, a vector of length 1 or a score from 0 to 1. All are finite."""
    num_tokens: int
    waiting_seconds: float
    """The time from the request's arrival to its first forward pass."""


def purpose_of(task: Task) -> str:
    """What a model of this task is for, as a phrase that completes "The model is ..."."""
    return f"{TASK_NAMES[task]}, for {_ROUTES[task]}"


def shortened(vectors: np.ndarray, dimensions: int | None) -> np.ndarray:
    """Keep the first `dimensions` components of each vector, and scale it to length 1 again."""
    if not dimensions or dimensions >= vectors.shape[-1]:
        return vectors
    return normalized(vectors[:, :dimensions])


def normalized(vectors: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(vectors.astype(np.float64), axis=-1, keepdims=True)
    scaled: np.ndarray = vectors / np.maximum(lengths, 1e-12)
    return scaled.astype(np.float32)
