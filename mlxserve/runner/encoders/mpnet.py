"""MPNet: BERT's layers under other names, with a learned bias on attention for each relative position."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxserve.cache.adapters import Arrays
from mlxserve.runner.encoders.berts import Bert
from mlxserve.runner.encoders.family import PaddedBatch

_BERT_NAMES = {
    "attention.attn.q.": "attention.self.query.",
    "attention.attn.k.": "attention.self.key.",
    "attention.attn.v.": "attention.self.value.",
    "attention.attn.o.": "attention.output.dense.",
    "attention.LayerNorm.": "attention.output.LayerNorm.",
}
_FIRST_POSITION = 2
_BUCKETS_EACH_WAY = 16
_EXACT_DISTANCES = 8


class MpNet(Bert):
    def build(self) -> Any:
        module = super().build()
        del module.embeddings.token_type_embeddings
        buckets, heads = self.config["relative_attention_num_buckets"], self.config["num_attention_heads"]
        module.encoder.relative_attention_bias = nn.Embedding(buckets, heads)
        return module

    def fit_tensors(self, tensors: Arrays) -> Arrays:
        for own, berts in _BERT_NAMES.items():
            tensors = {name.replace(own, berts): tensor for name, tensor in tensors.items()}
        return super().fit_tensors(tensors)

    def hidden_states(self, batch: PaddedBatch) -> Iterator[mx.array]:
        tables, length = self.module.embeddings, batch.tokens.shape[1]
        places = mx.arange(length)
        positions = tables.position_embeddings(places + _FIRST_POSITION)
        hidden = tables.LayerNorm(tables.word_embeddings(batch.tokens) + positions)
        buckets = mx.array([_bucket(offset) for offset in range(1 - length, length)])
        by_offset = self.module.encoder.relative_attention_bias(buckets).T
        mask = mx.where(batch.full_mask, by_offset[:, places - places[:, None] + length - 1], -mx.inf)
        for layer in self.module.layers:
            yield (hidden := layer(hidden, mask))


def _bucket(offset: int) -> int:
    """For a key `offset` places after its query. Far ones share: a new bucket as the square doubles."""
    distance = abs(offset)
    if distance >= _EXACT_DISTANCES:
        doublings = (distance**2 // _EXACT_DISTANCES**2).bit_length() - 1
        distance = min(_EXACT_DISTANCES + doublings, _BUCKETS_EACH_WAY - 1)
    return distance + _BUCKETS_EACH_WAY * (offset > 0)
