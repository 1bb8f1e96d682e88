"""Opening a model so that it fits in memory: whole, or with some or all of its experts left on disk."""

import contextlib

from mlxserve.config.settings import Settings
from mlxserve.engine.reservations import least_capacity
from mlxserve.errors import MlxserveError
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.runner import memory
from mlxserve.runner.experts.layout import ExpertLayer, expert_bytes, locate_experts, table_bytes
from mlxserve.runner.experts.streamer import staging_bytes
from mlxserve.runner.model import Model
from mlxserve.runner.share import Share
from mlxserve.runner.sizing import sizes_of

_SHARE_FOR_WEIGHTS = 0.75
"""Layers that stay whole leave the rest of the memory to contexts, the prompt cache and a drafter."""
_LEAST_SHARE_HELD = 0.5
"""If fewer of the layers could stay, their memory does more good as the system's page cache."""


def open_model(checkpoint: Checkpoint, settings: Settings, share: Share | None = None) -> Model:
    """No weights are read. The model may still be too large: see `check_fit`."""
    model = Model(checkpoint, settings, share)
    if settings.stream_experts:
        layers = locate_experts(model.module, checkpoint)
        model.stream_experts(layers[0 if _fits(model, settings) else _num_held(model, layers, settings) :])
        return model
    may_stream = settings.stream_experts is None and not (settings.shard or checkpoint.adapter)
    if may_stream and expert_bytes(model.module) and not _fits(model, settings):
        with contextlib.suppress(MlxserveError):  # the refusal will say how to convert the checkpoint
            return open_model(checkpoint, settings.model_copy(update={"stream_experts": True}))
    return model


def _fits(model: Model, settings: Settings) -> bool:
    return least_capacity(sizes_of(model), settings) <= memory.capacity(settings)


def _num_held(model: Model, layers: list[ExpertLayer], settings: Settings) -> int:
    """How many of the first layers keep their experts in memory, and so never wait for their routers."""
    for_streaming = staging_bytes(layers) + settings.expert_cache_size
    needed = least_capacity(sizes_of(model), settings) + for_streaming
    needed -= table_bytes(model.module, model.checkpoint)
    for num_held in reversed(range(len(layers))):
        needed -= layers[num_held].resident_bytes
        if needed <= _SHARE_FOR_WEIGHTS * memory.capacity(settings):
            return num_held if num_held >= _LEAST_SHARE_HELD * len(layers) else 0
    return 0
