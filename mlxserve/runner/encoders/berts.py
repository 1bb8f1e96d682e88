"""BERT, XLM-RoBERTa and ModernBERT, from mlx-vlm."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxserve.cache.adapters import Arrays
from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError
from mlxserve.models.encoders.layers import full_attention_period, rope_thetas
from mlxserve.runner.encoders.family import Family, PaddedBatch, pooled


class _FromMlxVlm(Family):
    def build_from(self, package: Any, config: Json) -> Any:
        model_class = package.SequenceClassificationModel if self.reranks else package.Model
        return model_class(package.ModelConfig.from_dict(config | {"num_labels": 1}))

    def fit_tensors(self, tensors: Arrays) -> Arrays:
        return dict(self.module.sanitize(tensors))


class Bert(_FromMlxVlm):
    def build(self) -> Any:
        from mlx_vlm.models import bert

        return self.build_from(bert, self.config)

    def fit_tensors(self, tensors: Arrays) -> Arrays:
        """The oldest checkpoints have TensorFlow's names for a norm's weight and bias."""
        renamed = {}
        for name, tensor in super().fit_tensors(tensors).items():
            with_weight = name.replace("LayerNorm.gamma", "LayerNorm.weight")
            renamed[with_weight.replace("LayerNorm.beta", "LayerNorm.bias")] = tensor
        return renamed

    def hidden_states(self, batch: PaddedBatch) -> Iterator[mx.array]:
        hidden = self.module.embeddings(batch.tokens, batch.types)
        for layer in self.module.layers:
            yield (hidden := layer(hidden, batch.full_mask))

    def logits(self, hidden: mx.array, batch: PaddedBatch) -> mx.array:
        logits: mx.array = self.module.classifier(self.module.pooler(hidden))
        return logits[:, 0]


class XlmRoberta(Bert):
    def build(self) -> Any:
        from mlx_vlm.models import xlm_roberta

        return self.build_from(xlm_roberta, self.config)

    def logits(self, hidden: mx.array, batch: PaddedBatch) -> mx.array:
        logits: mx.array = self.module.classifier(hidden)
        return logits[:, 0]


class ModernBert(_FromMlxVlm):
    def build(self) -> Any:
        from mlx_vlm.models import modernbert

        if (activation := self.config.get("hidden_activation", "gelu")) != "gelu":
            raise MlxserveError(f"its activation is {activation}, and only gelu is supported")
        thetas = rope_thetas(self.config, full="global_rope_theta", sliding="local_rope_theta")
        period = full_attention_period(self.config, "global_attn_every_n_layers", first_is_full=True)
        module = self.build_from(modernbert, self.config | thetas | period)
        for part in module.modules():
            if isinstance(part.get("act"), nn.GELU):
                part.act = nn.GELU()  # the model was trained with exact GELU, which mlx-vlm approximates
        return module

    def hidden_states(self, batch: PaddedBatch) -> Iterator[mx.array]:
        hidden = self.module.embeddings(batch.tokens)
        window = batch.window_mask(self.module.local_attention // 2)
        for layer in self.module.layers:
            yield (hidden := layer(hidden, batch.full_mask, window))
        yield self.module.final_norm(hidden)

    def logits(self, hidden: mx.array, batch: PaddedBatch) -> mx.array:
        summary = pooled(hidden, batch, self.module.config.classifier_pooling)
        logits: mx.array = self.module.classifier(self.module.head(summary))
        return logits[:, 0]
