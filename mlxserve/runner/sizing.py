"""What a model will take in memory, from its shapes, and the refusal of one that cannot fit."""

import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxserve.cache.adapters import KeyValueAdapter, RecurrentAdapter
from mlxserve.cache.footprint import Footprint, LayerFootprint
from mlxserve.config.settings import Settings
from mlxserve.engine.reservations import least_capacity
from mlxserve.engine.sizes import EXPANDING_WIDTH, ModelSizes
from mlxserve.errors import MlxserveError, RequestError
from mlxserve.models.encoders.spec import EncoderSpec
from mlxserve.runner import memory
from mlxserve.runner.drafters.drafting import MAX_BACKLOG, Drafting
from mlxserve.runner.experts.layout import expert_bytes, locate_experts, table_bytes
from mlxserve.runner.experts.streamer import staging_bytes
from mlxserve.runner.model import Model
from mlxserve.runner.patches.latent import expansion_size, is_latent_attention
from mlxserve.runner.patches.layers import uses_common_attention
from mlxserve.system import host, macos
from mlxserve.system.host import format_bytes

# Metal fuses attention for these head sizes on every Mac. The newest Macs fuse more.
_FUSED_HEAD_SIZES = (64, 80, 128)
# A pass holds this many copies of each kind of array at once.
_SCORE_COPIES = 2  # attention scores, before and after the mask
_LATENT_SCORE_COPIES = 4  # latent attention also scores the positions apart, and masks those
_EXPANSION_COPIES = 2  # Mistral 4 copies its keys, and Metal may still hold the layer before
_MASK_COPIES = 4  # a sliding window's mask, while it is built
_BIAS_COPIES = 2  # MPNet's bias on the scores, before and after the padding is masked
_LOGIT_COPIES = 3  # float32 logits, while a sampler filters them
_ACTIVATION_COPIES = 8  # the widest activation in a layer
_RESIDUAL_COPIES = 4  # the several residual streams of hyper-connections, while they are mixed
_ENCODER_ACTIVATION_COPIES = 12  # the widest activation in an encoder's layer
_HIDDEN_COPIES = 2  # the hidden states that a drafter reads, as the layers gave them and then joined
_ROOM_TO_WORK = 2 * 2**30


def sizes_of(model: Model, drafting: Drafting | None = None) -> ModelSizes:
    """The sizes of a model with its drafter. Their passes do not overlap, so only the larger one counts."""
    models, states = [model], [model.example_state]
    weight_bytes, backlog_bytes, hidden_bytes = model.weight_bytes, 0, 0
    if drafting:
        states.append(drafting.example)
        weight_bytes += drafting.drafter.weights.weight_bytes
        hidden_bytes = _HIDDEN_COPIES * drafting.hidden_bytes
        backlog_bytes = MAX_BACKLOG * hidden_bytes
        if isinstance(drafting.drafter.weights, Model):
            models.append(drafting.drafter.weights)
    layers = [layer for state in states for layer in state.footprint().layers]
    return ModelSizes(
        weight_bytes=weight_bytes,
        context=Footprint((*layers, LayerFootprint(fixed_bytes=backlog_bytes))),
        snapshot=Footprint(tuple(layer for state in states for layer in state.snapshot_footprint().layers)),
        activation_bytes=max(map(_activation_bytes, models)) + hidden_bytes,
        logit_bytes=_LOGIT_COPIES * mx.float32.size * model.vocabulary_size,
        score_bytes=max(map(_score_bytes, models)),
        expansion_bytes=max(map(_expansion_bytes, models)),
        expanding_width=2 if any(each.is_from_mlx_vlm for each in models) else EXPANDING_WIDTH,
        fuses_attention=all(map(_fuses_attention, models)),
    )


def sizes_of_encoder(spec: EncoderSpec, weight_bytes: int, dtype: mx.Dtype) -> ModelSizes:
    config = spec.config
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    is_fused = macos.runs_on_gpu() and (config.get("head_dim") or hidden // heads) in _FUSED_HEAD_SIZES
    has_window = spec.family in ("modernbert", "gemma3_text")
    window_bytes = _MASK_COPIES if has_window else 0
    bias_bytes = _BIAS_COPIES * heads * dtype.size if spec.family == "mpnet" else 0
    attention_bytes = 0 if is_fused else _SCORE_COPIES * heads * dtype.size + mx.bool_.size
    return ModelSizes(
        weight_bytes=weight_bytes,
        activation_bytes=_ENCODER_ACTIVATION_COPIES * max(hidden, config["intermediate_size"]) * dtype.size,
        score_bytes=window_bytes + bias_bytes + attention_bytes,
    )


def check_fit(model: Model, settings: Settings, drafting: Drafting | None = None) -> None:
    needed, capacity = least_capacity(sizes_of(model, drafting), settings), memory.capacity(settings)
    if needed <= capacity:
        return
    names = model.checkpoint.name + (f" with {drafting.description}" if drafting else "")
    names += f", streaming {model.streamed_part}," if model.experts else ""
    remedies = _ways_to_get_memory(needed) + _ways_to_need_less(model, settings, drafting, needed)
    raise RequestError(
        f"{names} needs {format_bytes(needed)} of memory, and {format_bytes(capacity)} can be used. "
        + (" ".join(remedies) or "Choose a smaller or more quantised model."),
        param="model",
        code="insufficient_memory",
    )


def bytes_if_streamed(model: Model) -> int | None:
    """The weights' memory with all the experts left on disk, or None for a model that cannot do that."""
    if model.checkpoint.adapter or not (experts := expert_bytes(model.module)):
        return None
    try:
        staging = staging_bytes(locate_experts(model.module, model.checkpoint))
    except MlxserveError:  # the checkpoint can be converted
        staging = 0
    return model.weight_bytes - experts - table_bytes(model.module, model.checkpoint) + staging


def _ways_to_get_memory(needed: int) -> list[str]:
    if needed <= memory.machine_capacity():
        return ["Raise --memory-limit."]
    if not macos.gpu_working_set() or needed >= (total := host.total_memory()):
        return []
    roomy = min(needed + _ROOM_TO_WORK, max(needed, total - macos.SYSTEM_RESERVE))
    return [
        f"This Mac has {format_bytes(total)}. To let its GPU use more until it restarts, "
        f"close other apps, run `sudo sysctl iogpu.wired_limit_mb={math.ceil(roomy / 2**20)}`, "
        "and start mlxserve again."
    ]


def _ways_to_need_less(model: Model, settings: Settings, drafting: Drafting | None, needed: int) -> list[str]:
    capacity = memory.capacity(settings)
    remedies = []
    if drafting and least_capacity(sizes_of(model), settings) <= capacity:
        remedies.append(f"It fits without {'--draft-model' if settings.draft_model else 'the drafter'}.")
    if settings.shard:
        remedies.append(f"That is for {model.share.description}. Add a Mac, or choose a smaller model.")
    if model.experts and settings.expert_cache_size:
        remedies.append("Lower --expert-cache-size, or choose a smaller model.")
    streamed = None if model.experts or settings.shard else bytes_if_streamed(model)
    if streamed and (if_streamed := needed - model.weight_bytes + streamed) <= capacity:
        remedies.append(f"With --stream-experts it needs about {format_bytes(if_streamed)}.")
        try:
            locate_experts(model.module, model.checkpoint)
        except MlxserveError as error:
            remedies.append(str(error))
    return remedies


def _activation_bytes(model: Model) -> int:
    """The memory for each token of a pass. Until the pass ends, every sliding layer also keeps them all."""
    config = model.checkpoint.text_config
    hidden = int(config.get("hidden_size") or 4096)
    layers = (
        each for each in model.module.modules() if not isinstance(each, nn.Embedding | nn.QuantizedEmbedding)
    )
    matrices = (weight for layer in layers for weight in layer.values() if getattr(weight, "ndim", 0) == 2)
    widest = max((len(matrix) for matrix in matrices if len(matrix) != model.vocabulary_size), default=hidden)
    routed = int(config.get("num_experts_per_tok") or 1) * hidden
    windows = sum(layer.bytes_per_token for layer in model.example_state.snapshot_footprint().layers)
    streams = max(getattr(each, "hc_count", getattr(each, "hc_mult", 0)) for each in model.module.modules())
    residuals = _RESIDUAL_COPIES * streams * hidden * mx.float32.size
    return _ACTIVATION_COPIES * max(widest, routed) * _float_size(model) + windows + residuals


def _score_bytes(model: Model) -> int:
    if all(isinstance(adapter, RecurrentAdapter) for adapter in model.example_state.adapters):
        return 0
    config = model.checkpoint.text_config
    heads = int(config.get("num_attention_heads") or config.get("n_head") or config.get("n_heads") or 64)
    copies = _LATENT_SCORE_COPIES if _expansion_bytes(model) else _SCORE_COPIES
    return copies * heads * _float_size(model) + mx.bool_.size


def _expansion_bytes(model: Model) -> int:
    attention = next(filter(is_latent_attention, model.module.modules()), None)
    return _EXPANSION_COPIES * expansion_size(attention) * _float_size(model) if attention else 0


def _fuses_attention(model: Model) -> bool:
    """Attention is not fused on a CPU, with a quantised or latent cache, or by a model's own function."""

    def is_fused(keys: Any, values: Any) -> bool:
        return isinstance(keys, mx.array) and keys.shape[-1] == values.shape[-1] in _FUSED_HEAD_SIZES

    adapters = model.example_state.adapters
    layers = (adapter.read() for adapter in adapters if isinstance(adapter, KeyValueAdapter))
    return (
        macos.runs_on_gpu()
        and uses_common_attention(model.module)
        and not model.example_state.is_opaque
        and all(is_fused(*entries) for entries in layers if entries)
    )


def _float_size(model: Model) -> int:
    return int(getattr(mx, model.dtype).size)
