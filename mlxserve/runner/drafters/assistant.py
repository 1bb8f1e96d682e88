"""Gemma 4's assistants: a few narrow layers that attend to the target's own keys and values.

So an assistant has no cache, and a hit in the prompt cache leaves it nothing to catch up on.
"""

import copy
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map
from mlx_lm.models import gemma4_text

from mlxserve.cache.adapters import KeyValueAdapter
from mlxserve.core.request import Json
from mlxserve.models.drafters import DrafterSpec
from mlxserve.runner.batch.attention import GroupedKeys
from mlxserve.runner.drafters.attention import one_group_per_row
from mlxserve.runner.drafters.base import Drafter, DraftRow
from mlxserve.runner.drafters.state import DrafterState
from mlxserve.runner.drafters.target import Target
from mlxserve.runner.drafters.weights import DrafterWeights
from mlxserve.runner.lazy_weights import open_tensors

_DEFAULTS = {"tie_word_embeddings": True, "num_centroids": 2048, "centroid_intermediate_top_k": 32}


class _Clusters(nn.Module):  # type: ignore[misc]
    """The small assistants score only the tokens of the likeliest clusters."""

    def __init__(self, config: Json, args: Any) -> None:
        super().__init__()
        self._count: int = config["centroid_intermediate_top_k"]
        self.centroids = nn.Linear(args.hidden_size, config["num_centroids"], bias=False)
        self.token_ordering = mx.zeros(args.vocab_size, mx.int32)

    def check_ordering(self) -> None:
        """Drafts come straight from this table, and MLX reads past the embeddings for any other token."""
        ordering = self.token_ordering
        with mx.stream(mx.cpu):
            if not mx.all((ordering >= 0) & (ordering < ordering.size)):
                raise ValueError("its token_ordering has tokens that are not in the vocabulary")

    def likeliest(self, hidden: mx.array, embedding: Any) -> mx.array:
        scores = self.centroids(hidden[:, 0])
        best = mx.argpartition(-scores, self._count - 1, axis=-1)[:, : self._count]
        tokens = self.token_ordering.reshape(scores.shape[-1], -1)[best].flatten(1).astype(mx.uint32)
        logits = embedding(tokens) @ hidden.swapaxes(1, 2)
        return mx.take_along_axis(tokens, mx.argmax(logits, axis=1), axis=1)


class _Network(nn.Module):  # type: ignore[misc]
    def __init__(self, config: Json) -> None:
        super().__init__()
        text = copy.deepcopy(config["text_config"])
        text |= {"num_kv_shared_layers": text["num_hidden_layers"], "hidden_size_per_layer_input": 0}
        args = gemma4_text.ModelArgs.from_dict(text)
        self.pre_projection = nn.Linear(2 * config["backbone_hidden_size"], args.hidden_size, bias=False)
        self.embed_tokens = nn.Embedding(args.vocab_size, args.hidden_size)
        self.layers = [gemma4_text.DecoderLayer(args, number) for number in range(args.num_hidden_layers)]
        self.norm = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)
        self.post_projection = nn.Linear(args.hidden_size, config["backbone_hidden_size"], bias=False)
        if not config["tie_word_embeddings"]:
            self.lm_head = nn.Linear(args.hidden_size, args.vocab_size, bias=False)
        if config.get("use_ordered_embeddings"):
            self.masked_embedding = _Clusters(config, args)

    def likeliest(self, hidden: mx.array) -> Any:
        if "masked_embedding" in self:
            return self.masked_embedding.likeliest(hidden, self.embed_tokens)
        return mx.argmax(self.get("lm_head", self.embed_tokens.as_linear)(hidden), axis=-1)


class AssistantDrafter(Drafter):
    max_depth = 6

    def __init__(self, spec: DrafterSpec, target: Target) -> None:
        self._target = target
        self.taps = [target.trunk.norm]
        config = _DEFAULTS | spec.checkpoint.config
        self._network = _Network(config)
        tensors = {name.removeprefix("model."): tensor for name, tensor in open_tensors(spec.files).items()}
        if config["tie_word_embeddings"]:
            tensors.pop("lm_head.weight", None)
        self.weights = DrafterWeights(self._network, tensors, target)
        if "masked_embedding" in self._network:
            self._network.masked_embedding.check_ordering()
        # Later layers replace earlier ones, which leaves the target's last of each kind.
        self._sources = {
            "sliding_attention" if adapter.window else "full_attention": (number, adapter)
            for number, adapter in enumerate(target.model.new_state().adapters)
            if isinstance(adapter, KeyValueAdapter)
        }

    def new_caches(self) -> list[Any]:
        return []

    def remember(self, state: DrafterState, _tokens: mx.array, hidden: mx.array) -> None:
        state.last_hidden = hidden[:, -1:]

    def draft(self, rows: list[DraftRow], depth: int) -> mx.array:
        network, masks = self._network, [None] * len(rows)
        keys = {kind: self._target_keys(rows, *source) for kind, source in self._sources.items()}
        # Every step of a draft stands at its first token's position, as in Google's code in transformers.
        # Some other engines use the position before that, so their drafts can differ from ours.
        positions = mx.array([row.state.length for row in rows])
        hidden = mx.concatenate([row.state.last_hidden for row in rows])  # type: ignore[misc]
        tokens = [mx.array([row.tokens for row in rows], mx.uint32)]
        for _ in range(depth):
            inner = network.pre_projection(mx.concatenate([self._target.embed(tokens[-1]), hidden], axis=-1))
            for layer in network.layers:
                inner, *_ = layer(inner, masks, shared_kv=(keys[layer.layer_type], None), offset=positions)
            inner = network.norm(inner)
            hidden = network.post_projection(inner)
            tokens.append(network.likeliest(inner))
        return mx.concatenate(tokens[1:], axis=1)

    @staticmethod
    def _target_keys(rows: list[DraftRow], number: int, example: KeyValueAdapter) -> GroupedKeys:
        """The target's keys and values.

        `example` is passed on, so that attention sees if they are quantised.
        """
        entries = [row.read_target(number) for row in rows]
        if window := example.window:  # the new token takes one place in the window
            entries = tree_map(lambda part: part[:, :, 1 - window :], entries)
        return GroupedKeys(one_group_per_row(len(rows), 1), [example.layer] * len(rows), entries)
