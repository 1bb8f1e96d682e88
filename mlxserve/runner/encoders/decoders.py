"""Encoders that were made from language models, over mlx-lm's layers."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from mlx_lm.models import gemma3_text, qwen3

from mlxserve.cache.adapters import Arrays
from mlxserve.models.encoders.layers import full_attention_period, rope_thetas
from mlxserve.runner.encoders.family import Family, PaddedBatch, pooled


class Qwen3(Family):
    """Attention is causal, so no token sees the padding that follows it."""

    @property
    def _has_own_head(self) -> bool:
        return self.reranks and not self.config.get("tie_word_embeddings")

    def build(self) -> Any:
        config = self.config | {"tie_word_embeddings": not self._has_own_head}
        return qwen3.Model(qwen3.ModelArgs.from_dict(config))

    def fit_tensors(self, tensors: Arrays) -> Arrays:
        head = {name: tensor for name, tensor in tensors.items() if name.startswith("lm_head.")}
        trunk = {f"model.{name}": tensor for name, tensor in _trunk_tensors(tensors).items()}
        return trunk | head if self._has_own_head else trunk

    def hidden_states(self, batch: PaddedBatch) -> Iterator[mx.array]:
        trunk = self.module.model
        hidden = trunk.embed_tokens(batch.tokens)
        for layer in trunk.layers:
            yield (hidden := layer(hidden, "causal"))
        yield trunk.norm(hidden)

    def logits(self, hidden: mx.array, batch: PaddedBatch) -> mx.array:
        assert self.model.verdict_tokens
        yes, no = self.model.verdict_tokens
        head = self.module.lm_head if self._has_own_head else self.module.model.embed_tokens.as_linear
        logits: mx.array = head(pooled(hidden, batch, "lasttoken"))
        return logits[:, yes].astype(mx.float32) - logits[:, no].astype(mx.float32)


class EmbeddingGemma(Family):
    """Tokens see each other both ways, and in a sliding layer only as far as half its window."""

    def build(self) -> Any:
        thetas = rope_thetas(self.config, full="rope_theta", sliding="rope_local_base_freq")
        period = full_attention_period(self.config, "sliding_window_pattern", first_is_full=False)
        return gemma3_text.Gemma3Model(gemma3_text.ModelArgs.from_dict(self.config | thetas | period))

    def fit_tensors(self, tensors: Arrays) -> Arrays:
        return _trunk_tensors(tensors)

    def hidden_states(self, batch: PaddedBatch) -> Iterator[mx.array]:
        hidden = self.module.embed_tokens(batch.tokens) * self.module.args.hidden_size**0.5
        window = batch.window_mask(self.module.window_size // 2)
        for layer in self.module.layers:
            yield (hidden := layer(hidden, window if layer.self_attn.is_sliding else batch.full_mask))
        yield self.module.norm(hidden)


def _trunk_tensors(tensors: Arrays) -> Arrays:
    """A model that was saved without its head has no prefix."""
    return {
        name.removeprefix("model."): tensor
        for name, tensor in tensors.items()
        if not name.startswith("lm_head.")
    }
