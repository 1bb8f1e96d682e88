"""DFlash 1 and 2: a few Qwen3 layers that fill in a whole block of masked tokens in one pass.

Their keys and values for the text so far are projected straight from the target's hidden states.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models import qwen3
from mlx_lm.models.cache import KVCache

from mlxserve.core.request import Json
from mlxserve.models.drafters import DrafterSpec
from mlxserve.models.drafters.formats import dflash_options
from mlxserve.runner.drafters.attention import CacheTail, grouped_by_row
from mlxserve.runner.drafters.base import Drafter, DraftRow
from mlxserve.runner.drafters.dflash2 import CandidateSelector, Convolution
from mlxserve.runner.drafters.state import DrafterState
from mlxserve.runner.drafters.target import Target
from mlxserve.runner.drafters.weights import DrafterWeights
from mlxserve.runner.lazy_weights import open_tensors


def _unrounded_yarn(args: Any) -> mx.array:
    """YaRN's periods. mlx-lm rounds the ends of their ramp, even if `truncate` is false, as in gpt-oss."""
    yarn = args.rope_scaling
    periods = args.rope_theta ** (np.arange(0, args.head_dim, 2) / args.head_dim)
    turns = yarn["original_max_position_embeddings"] / (2 * np.pi * periods)
    ramp = np.log([yarn.get("beta_slow", 1), yarn.get("beta_fast", 32)])
    return mx.array(periods / np.interp(np.log(turns), ramp, [1 / yarn["factor"], 1]), mx.float32)


class _Layer(qwen3.TransformerBlock):  # type: ignore[misc]
    def __init__(self, args: Any, config: Json, kind: str) -> None:
        super().__init__(args)
        if config.get("attention_bias"):  # as in gpt-oss's drafters. mlx-lm's Qwen3 does not read this key.
            for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
                self.self_attn[name].bias = mx.zeros(len(self.self_attn[name].weight))
        if (args.rope_scaling or {}).get("truncate") is False:
            self.self_attn.rope._freqs = _unrounded_yarn(args)
        self.window: int | None = config["sliding_window"] if kind == "sliding_attention" else None
        self.is_causal = bool(self.window) if config["is_causal"] is None else config["is_causal"]
        if config.get("conv_kernel_size"):
            self.attention_conv, self.mlp_conv = Convolution(config), Convolution(config)

    def __call__(self, block: mx.array, caches: list[CacheTail]) -> mx.array:
        width = block.shape[1]
        masks = [self._mask(cache.size, width) for cache in caches]

        def attend(inputs: mx.array) -> Any:
            return self.self_attn(inputs, masks, grouped_by_row(caches, width))

        block = block + self._run(attend, self.input_layernorm(block), self.get("attention_conv"))
        return block + self._run(self.mlp, self.post_attention_layernorm(block), self.get("mlp_conv"))

    def visible_part(self, cache: Any, start: int) -> CacheTail:
        return CacheTail(cache, max(start, cache.offset - self.window + 1) if self.window else start)

    @staticmethod
    def _run(
        sublayer: Callable[[mx.array], mx.array], inputs: mx.array, conv: Convolution | None
    ) -> mx.array:
        return sublayer(inputs) if conv is None else conv.around(sublayer, inputs)

    def _mask(self, context: int, width: int) -> Any:
        if not self.window:
            return "causal" if self.is_causal else None
        keys = mx.arange(context + width)
        distance = keys[context:, None] - keys
        visible = (distance < self.window) | (keys >= context)
        return visible & (distance >= 0) if self.is_causal else visible


class _Network(nn.Module):  # type: ignore[misc]
    def __init__(self, config: Json) -> None:
        super().__init__()
        args = qwen3.ModelArgs.from_dict({"tie_word_embeddings": False} | config)
        kinds = config.get("layer_types") or ["full_attention"] * args.num_hidden_layers
        self.fc = nn.Linear(len(config["target_layer_ids"]) * args.hidden_size, args.hidden_size, bias=False)
        self.hidden_norm = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)
        self.layers = [_Layer(args, config, kind) for kind in kinds]
        self.norm = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)
        if config.get("selector_rank"):
            self.candidate_selector = CandidateSelector(config)


class DFlashDrafter(Drafter):
    def __init__(self, spec: DrafterSpec, target: Target) -> None:
        self._config = config = dflash_options(spec.checkpoint.config)
        self._target = target
        self._network = _Network(config)
        self.max_depth = config["block_size"] - 1
        self.taps = [target.trunk.layers[number] for number in config["target_layer_ids"]]
        tensors = {
            f"{name}.weight" if name.endswith("_codebook") else name: tensor
            for name, tensor in open_tensors(spec.files).items()
        }
        self.weights = DrafterWeights(self._network, tensors, target)

    def new_caches(self) -> list[Any]:
        """A sliding layer keeps every token too, so that the prompt cache can resume it at any of them."""
        return [KVCache() for _ in self._network.layers]

    def remember(self, state: DrafterState, _tokens: mx.array, hidden: mx.array) -> None:
        context = self._network.hidden_norm(self._network.fc(hidden))
        for layer, cache in zip(self._network.layers, state.caches, strict=True):
            # The output is dropped, so only the keys and values are ever computed.
            layer.self_attn(context, None, cache)

    def draft(self, rows: list[DraftRow], depth: int) -> mx.array:
        network, config = self._network, self._config
        tokens = mx.array([row.tokens + [config["mask_token_id"]] * depth for row in rows], mx.uint32)
        block = self._target.embed(tokens) * config["input_embedding_scale"]
        with ExitStack() as undo:
            for row in rows:
                undo.enter_context(row.state.tentatively())
            for number, layer in enumerate(network.layers):
                caches = [layer.visible_part(row.state.caches[number], row.state.start) for row in rows]
                block = layer(block, caches)
        hidden = network.norm(block[:, 1:])
        logits = self._target.logits(hidden)
        if "candidate_selector" not in network:
            return mx.argmax(logits, axis=-1)
        selector: CandidateSelector = network.candidate_selector
        return selector.choose(tokens[:, 0], hidden, logits)
