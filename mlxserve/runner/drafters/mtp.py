"""The multi-token prediction head of Qwen3.5 and its successors: one more layer on top of the target.

From a token and the target's hidden state before it, the head predicts the next token. For a deeper draft
its own output stands in for the hidden state.
"""

import copy
import re
from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import qwen3_5
from mlx_lm.models.cache import ArraysCache, KVCache

from mlxserve.cache.adapters import Arrays
from mlxserve.models.drafters import DrafterSpec
from mlxserve.runner.drafters.attention import CacheTail, grouped_by_row
from mlxserve.runner.drafters.base import Drafter, DraftRow
from mlxserve.runner.drafters.state import DrafterState
from mlxserve.runner.drafters.target import Target
from mlxserve.runner.drafters.weights import DrafterWeights
from mlxserve.runner.lazy_weights import open_tensors

_ONE_EXPERT = re.compile(r"(.+)\.experts\.(\d+)\.(.+)")


class _Head(nn.Module):  # type: ignore[misc]
    def __init__(self, args: Any) -> None:
        super().__init__()
        self.pre_fc_norm_embedding = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)
        self.pre_fc_norm_hidden = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)
        self.fc = nn.Linear(2 * args.hidden_size, args.hidden_size, bias=False)
        self.layers = [qwen3_5.DecoderLayer(args, layer_idx=args.full_attention_interval - 1)]
        self.norm = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)

    def __call__(self, embeddings: mx.array, hidden: mx.array, mask: Any, cache: Any) -> Any:
        halves = [self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(hidden)]
        return self.norm(self.layers[0](self.fc(mx.concatenate(halves, axis=-1)), mask, cache))


class MtpDrafter(Drafter):
    max_depth = 6

    def __init__(self, spec: DrafterSpec, target: Target) -> None:
        self._target = target
        self.taps = [target.trunk.norm]
        config = copy.deepcopy(spec.checkpoint.text_config)  # mlx-lm rewrites its rope keys
        self._head = _Head(qwen3_5.TextModelArgs.from_dict(config))
        with mx.stream(mx.cpu):
            tensors = _with_stacked_experts(_head_tensors(open_tensors(spec.files)))
            tensors = _with_full_norms(tensors, target.trunk.norm.weight)
        self.weights = DrafterWeights(self._head, tensors, target)

    def new_caches(self) -> list[Any]:
        """The second cache holds the last hidden state, so that a snapshot has it for the next token."""
        return [KVCache(), ArraysCache(1)]

    def remember(self, state: DrafterState, tokens: mx.array, hidden: mx.array) -> None:
        entries, last = state.caches
        before = mx.zeros_like(hidden[:, :1]) if last[0] is None else last[0]
        last[0] = mx.contiguous(hidden[:, -1:])
        preceding = mx.concatenate([before, hidden[:, :-1]], axis=1)
        # The output is dropped, so only the keys and values are ever computed.
        self._head(self._target.embed(tokens), preceding, None, entries)

    def draft(self, rows: list[DraftRow], depth: int) -> mx.array:
        # The first token has no hidden state before it, and so no true entry.
        caches = [CacheTail(row.state.caches[0], max(1, row.state.start)) for row in rows]
        hidden = mx.concatenate([row.state.caches[1][0] for row in rows])
        tokens = [mx.array([row.tokens for row in rows], mx.uint32)]
        with ExitStack() as undo:
            for row in rows:
                undo.enter_context(row.state.tentatively())
            for _ in range(depth):
                embeddings = self._target.embed(tokens[-1])
                hidden = self._head(embeddings, hidden, [None] * len(rows), grouped_by_row(caches, 1))
                tokens.append(mx.argmax(self._target.logits(hidden), axis=-1))
        return mx.concatenate(tokens[1:], axis=1)


def _head_tensors(tensors: Arrays) -> Arrays:
    """The head's tensors have a prefix among the target's. In a file of their own they may have none."""
    prefixed = {name.partition("mtp.")[2]: tensor for name, tensor in tensors.items() if "mtp." in name}
    return prefixed or tensors


def _with_stacked_experts(tensors: Arrays) -> Arrays:
    """mlx-lm has one tensor for each projection. Qwen publishes one for each expert, or fuses two of them."""
    converted: Arrays = {}
    by_projection: defaultdict[str, dict[int, mx.array]] = defaultdict(dict)
    for name, tensor in tensors.items():
        mlp, _, projection = name.rpartition(".experts.")
        if match := _ONE_EXPERT.fullmatch(name):
            by_projection[f"{mlp}.switch_mlp.{match[3]}"][int(match[2])] = tensor
        elif projection == "gate_up_proj":
            gate, up = map(mx.contiguous, mx.split(tensor, 2, axis=-2))
            converted |= {f"{mlp}.switch_mlp.gate_proj.weight": gate, f"{mlp}.switch_mlp.up_proj.weight": up}
        elif projection == "down_proj":
            converted[f"{mlp}.switch_mlp.down_proj.weight"] = tensor
        else:
            converted[name] = tensor
    for name, experts in by_projection.items():
        converted[name] = mx.stack([experts[number] for number in sorted(experts)])
    return converted


def _with_full_norms(tensors: Arrays, targets_last_norm: mx.array) -> Arrays:
    """Qwen stores each norm's weights minus one. A conversion adds the one back to all, some or none.

    No name or metadata says which, but the means do. As Qwen stores them, the embedding's norm is about -0.73
    and the layer's first about 0. The last is over 2 once converted, and no smaller than the target's. Where
    a mean is not clear, that norm is taken to be stored like the embedding's.
    """
    means = {
        name: float(tensor.astype(mx.float32).mean()) for name, tensor in tensors.items() if "norm" in name
    }
    inputs_are_raw = means.get("pre_fc_norm_embedding.weight", 0) < 0
    layer_is_raw = means.get("layers.0.input_layernorm.weight", 1) < (0.75 if inputs_are_raw else 0.25)
    least_converted = max(2.0, float(targets_last_norm.astype(mx.float32).mean()) - 0.2)
    last_is_raw = inputs_are_raw and means.get("norm.weight", 0) < least_converted

    def is_raw(name: str) -> bool:
        return {"layers": layer_is_raw, "norm": last_is_raw}.get(name.partition(".")[0], inputs_are_raw)

    return tensors | {name: tensors[name] + 1 for name in means if is_raw(name)}
