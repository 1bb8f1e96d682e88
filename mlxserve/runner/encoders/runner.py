"""Runs one encoder: a padded batch through its layers, and then its pooling or its score."""

import logging
from collections.abc import Generator, Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxserve.cache.adapters import Arrays
from mlxserve.cache.arrays import eval_sync
from mlxserve.core.encoders import normalized
from mlxserve.engine.encode import EncoderModel, TokenizedText
from mlxserve.errors import MlxserveError, first_line
from mlxserve.runner.encoders.berts import Bert, ModernBert, XlmRoberta
from mlxserve.runner.encoders.decoders import EmbeddingGemma, Qwen3
from mlxserve.runner.encoders.family import Family, PaddedBatch, pooled
from mlxserve.runner.encoders.mpnet import MpNet
from mlxserve.runner.encoders.nomic import Nomic
from mlxserve.runner.lazy_weights import cast_floats, fill, open_tensors, read_in_slices, weights_of
from mlxserve.runner.sizing import sizes_of_encoder
from mlxserve.system import macos
from mlxserve.system.host import format_bytes

log = logging.getLogger(__name__)

_FAMILIES: dict[str, type[Family]] = {
    "bert": Bert,
    "xlm-roberta": XlmRoberta,
    "modernbert": ModernBert,
    "mpnet": MpNet,
    "nomic_bert": Nomic,
    "qwen3": Qwen3,
    "gemma3_text": EmbeddingGemma,
}


class MlxEncoder:
    """An encoder whose weights stay on disk until its first pass."""

    def __init__(self, model: EncoderModel) -> None:
        self._spec = spec = model.encoder
        try:
            tensors = self._read_tensors()
            self.dtype = self._choose_dtype(tensors)
            tensors = cast_floats(tensors, self.dtype)
            dense = {name: tensors.pop(name) for name in list(tensors) if name.startswith("dense.")}
            self._family = _FAMILIES[spec.family](model)
            fill(self._family.module, self._family.fit_tensors(tensors))
            self._head = _build_head(dense, spec.config["hidden_size"])
        except Exception as error:
            raise MlxserveError(f"Cannot load {spec.name}: {first_line(error)}") from error
        weights = weights_of(self._family.module) + weights_of(self._head)
        self.sizes = sizes_of_encoder(spec, sum(weight.nbytes for weight in weights), self.dtype)
        self._loading = self._load(weights)

    def encode(self, texts: list[TokenizedText]) -> Generator[None, None, np.ndarray]:
        try:
            return (yield from self._encode(texts))
        except Exception as error:  # a wrong value in a config may fail only here, deep in a layer
            raise MlxserveError(f"Cannot run {self._spec.name}: {first_line(error)}") from error

    def _encode(self, texts: list[TokenizedText]) -> Generator[None, None, np.ndarray]:
        # With `yield from`, a pass that is abandoned would close the loading for the next one too.
        for _ in self._loading:
            yield
        if not texts:
            return np.empty(0, np.float32)
        batch = PaddedBatch.of(texts)
        for hidden in self._family.hidden_states(batch):
            eval_sync(hidden)
            yield
        if self._spec.pooling:
            return normalized(_to_numpy(self._through_head(pooled(hidden, batch, self._spec.pooling))))
        logits = self._family.logits(hidden, batch).astype(mx.float32)
        return _to_numpy(mx.where(mx.isfinite(logits), mx.sigmoid(logits), mx.nan))

    def _through_head(self, vectors: mx.array) -> mx.array:
        with_tanh = {number for number, layer in enumerate(self._spec.dense_layers) if layer.has_tanh}
        for number, layer in enumerate(self._head.dense):
            vectors = mx.tanh(layer(vectors)) if number in with_tanh else layer(vectors)
        return vectors

    def _load(self, weights: list[mx.array]) -> Iterator[None]:
        log.info("Loading %s (%s)", self._spec.name, format_bytes(self.sizes.weight_bytes))
        yield from read_in_slices(weights)

    def _read_tensors(self) -> Arrays:
        """Dense layers get the names that they have in an MLX conversion."""
        tensors = open_tensors(self._spec.checkpoint.weight_files)
        for number, layer in enumerate(self._spec.dense_layers):
            for name, tensor in open_tensors([layer.file]).items():
                tensors[f"dense.{number}.{name.removeprefix('linear.')}"] = tensor
        return tensors

    def _choose_dtype(self, tensors: Arrays) -> mx.Dtype:
        if self._spec.dtype != "auto":
            dtype: mx.Dtype = getattr(mx, self._spec.dtype)
            return dtype
        floats = [tensor for tensor in tensors.values() if mx.issubdtype(tensor.dtype, mx.floating)]
        # On a CPU, MLX uses BLAS for float32 alone.
        return max(floats, key=lambda tensor: tensor.size).dtype if macos.runs_on_gpu() else mx.float32


def _build_head(tensors: Arrays, width: int) -> Any:
    """The dense layers that follow the pooling."""
    head = nn.Module()
    head.dense = []
    while f"dense.{len(head.dense)}.weight" in tensors:
        name = f"dense.{len(head.dense)}"
        inputs, width = width, len(tensors[f"{name}.weight"])
        head.dense.append(nn.Linear(inputs, width, bias=f"{name}.bias" in tensors))
    if tensors:
        fill(head, tensors)
    return head


def _to_numpy(values: mx.array) -> np.ndarray:
    eval_sync(values := values.astype(mx.float32))
    return np.array(values)
