"""What differs between the kinds of encoder. The layers are the libraries', and we run them one by one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlxserve.cache.adapters import Arrays
from mlxserve.engine.encode import EncoderModel, TokenizedText


class PaddedBatch(NamedTuple):
    """The padding is on the right, so every text keeps its positions."""

    tokens: mx.array
    types: mx.array
    is_real: mx.array

    @classmethod
    def of(cls, texts: list[TokenizedText]) -> "PaddedBatch":
        lengths = np.array([len(text.tokens) for text in texts])
        is_real = np.arange(lengths.max()) < lengths[:, None]
        tokens, types = np.zeros((2, *is_real.shape), np.int32)
        tokens[is_real] = np.concatenate([text.tokens for text in texts])
        types[is_real] = np.concatenate([text.types for text in texts])
        return cls(mx.array(tokens), mx.array(types), mx.array(is_real.view(np.uint8), mx.bool_))

    @property
    def full_mask(self) -> mx.array:
        return self.is_real[:, None, None, :]

    def window_mask(self, reach: int) -> mx.array:
        """Padding attends to itself, since a row with nothing to attend to gives NaN, which would spread."""
        keys = mx.arange(self.tokens.shape[1])
        queries = keys[:, None]
        is_near = (keys >= queries - reach) & (keys <= queries + reach)
        return (self.full_mask & is_near) | mx.equal(keys, queries)


class Family(ABC):
    def __init__(self, model: EncoderModel) -> None:
        self.model = model
        self.config = model.encoder.config
        self.reranks = model.spec.task == "rerank"
        self.module = self.build()

    @abstractmethod
    def build(self) -> Any:
        """The module, with no weights yet."""

    @abstractmethod
    def fit_tensors(self, tensors: Arrays) -> Arrays:
        """Rename the tensors as the module names them, and drop those that it does not use."""

    @abstractmethod
    def hidden_states(self, batch: PaddedBatch) -> Iterator[mx.array]:
        """The hidden states after each layer. The last is the model's output."""

    def logits(self, hidden: mx.array, batch: PaddedBatch) -> mx.array:
        """A reranker's logit for each row."""
        raise NotImplementedError


def pooled(hidden: mx.array, batch: PaddedBatch, mode: str) -> mx.array:
    from mlx_vlm.models.pooling import pool_by_config

    vectors: mx.array = pool_by_config(hidden, batch.is_real.astype(mx.int32), {"pooling_mode": mode})
    return vectors.astype(hidden.dtype)
