"""nomic-embed-text: a BERT with rotary positions, a gated MLP and no biases. No MLX library has it."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxserve.cache.adapters import Arrays
from mlxserve.core.request import Json
from mlxserve.runner.encoders.family import Family, PaddedBatch


class _Layer(nn.Module):  # type: ignore[misc]
    def __init__(self, config: Json) -> None:
        super().__init__()
        width, inner = config["hidden_size"], config["intermediate_size"]
        self._heads: int = config["num_attention_heads"]
        self.attn = {"Wqkv": nn.Linear(width, 3 * width, False), "out_proj": nn.Linear(width, width, False)}
        self.mlp = {name: nn.Linear(width, inner, False) for name in ("fc11", "fc12")}
        self.mlp["fc2"] = nn.Linear(inner, width, False)
        self.norm1, self.norm2 = (nn.LayerNorm(width, config["layer_norm_eps"]) for _ in range(2))

    def __call__(self, hidden: mx.array, angles: mx.array, mask: mx.array) -> mx.array:
        by_head = mx.unflatten(self.attn["Wqkv"](hidden), -1, (3, self._heads, -1))
        queries, keys, values = by_head.transpose(2, 0, 3, 1, 4)
        attended = mx.fast.scaled_dot_product_attention(
            _rotated(queries, angles), _rotated(keys, angles), values, scale=keys.shape[-1] ** -0.5, mask=mask
        )
        hidden = self.norm1(hidden + self.attn["out_proj"](attended.swapaxes(1, 2).flatten(2)))
        gated = self.mlp["fc11"](hidden) * nn.silu(self.mlp["fc12"](hidden))
        output: mx.array = self.norm2(hidden + self.mlp["fc2"](gated))
        return output


class Nomic(Family):
    def build(self) -> Any:
        config, module = self.config, nn.Module()
        module.embeddings = {
            "word_embeddings": nn.Embedding(config["vocab_size"], config["hidden_size"]),
            "token_type_embeddings": nn.Embedding(config["type_vocab_size"], config["hidden_size"]),
        }
        module.emb_ln = nn.LayerNorm(config["hidden_size"], config["layer_norm_eps"])
        module.layers = [_Layer(config) for _ in range(config["num_hidden_layers"])]
        return module

    def fit_tensors(self, tensors: Arrays) -> Arrays:
        return {name.removeprefix("encoder."): tensor for name, tensor in tensors.items()}

    def hidden_states(self, batch: PaddedBatch) -> Iterator[mx.array]:
        tables, angles = self.module.embeddings, self._angles(batch)
        embedded = tables["word_embeddings"](batch.tokens) + tables["token_type_embeddings"](batch.types)
        hidden = self.module.emb_ln(embedded)
        for layer in self.module.layers:
            yield (hidden := layer(hidden, angles, batch.full_mask))

    def _angles(self, batch: PaddedBatch) -> mx.array:
        """Dynamic NTK scaling goes by each text's own length, so that its batch cannot change its vector."""
        config = self.config
        size = config["hidden_size"] // config["num_attention_heads"]
        excess = mx.maximum(batch.full_mask.sum(axis=-1, keepdims=True) / config["trained_length"] - 1, 0)
        bases = config["rope_theta"] * (1 + (config["rope_factor"] or 0) * excess) ** (size / (size - 2))
        angles: mx.array = mx.arange(batch.tokens.shape[1])[:, None] / bases ** (mx.arange(0, size, 2) / size)
        return angles


def _rotated(heads: mx.array, angles: mx.array) -> mx.array:
    """mx.fast.rope cannot take a base for each row."""
    first, second = mx.split(heads, 2, axis=-1)
    cos, sin = mx.cos(angles).astype(heads.dtype), mx.sin(angles).astype(heads.dtype)
    return mx.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
