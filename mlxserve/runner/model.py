"""A model in memory. mlx-lm loads it; we choose its precision and check that it fits."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_lm.models.cache import KVCache, QuantizedKVCache, make_prompt_cache
from mlx_lm.utils import load_model

from mlxserve.cache.arrays import eval_sync
from mlxserve.cache.footprint import Footprint
from mlxserve.cache.state import Kind, ModelState, kind_of
from mlxserve.config.settings import Settings
from mlxserve.errors import MlxserveError, RequestError, first_line
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.runner import memory
from mlxserve.runner.experts.layout import expert_bytes, expert_parameters, locate_experts
from mlxserve.runner.experts.streamer import ExpertStreamer, staging_bytes
from mlxserve.runner.loading import refuse_untrusted_code
from mlxserve.system.host import format_bytes

log = logging.getLogger(__name__)

_FLOAT32_SHARE_OF_MEMORY = 0.8


class Model:
    """A model whose weights stay on disk until `load`."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        refuse_untrusted_code(checkpoint, settings)
        self.checkpoint = checkpoint
        self._settings = settings
        try:
            self.model, _ = load_model(
                checkpoint.folder, lazy=True, trust_remote_code=settings.trust_remote_code
            )
        except Exception as error:
            raise MlxserveError(f"Cannot load {checkpoint.name}: {first_line(error)}") from error
        if dtype := self._choose_dtype(settings):
            self._cast(dtype)
        self._kv_group_size = self._choose_kv_group_size() if settings.kv_bits else None
        example = self.new_state()
        self.footprint = Footprint.measure(self.model, example)
        self.can_batch = all(hasattr(cache, "merge") for cache in example.caches) and all(
            kind_of(layer) is not Kind.OPAQUE and hasattr(layer, "merge") and _is_filled(layer)
            for layer in example.layers
        )
        self.experts: ExpertStreamer | None = None
        if settings.stream_experts:
            self.experts = ExpertStreamer(locate_experts(self.model, checkpoint), settings.expert_cache_size)
            state = self.new_state()
            self.experts.trace(lambda: state.forward(self.model, mx.zeros((1, 2), mx.int32)), state.arrays)

    @property
    def weight_bytes(self) -> int:
        resident = (weight for weight in self._weights(with_experts=not self.experts))
        return sum(weight.nbytes for weight in resident) + (self.experts.size if self.experts else 0)

    @property
    def working_bytes_per_token(self) -> int:
        """Roughly what one layer's activations take during a pass."""
        return 64 * int(self.checkpoint.text_config.get("hidden_size") or 4096)

    @property
    def dtype(self) -> str:
        floats = [
            weight for weight in self._weights(with_experts=False) if mx.issubdtype(weight.dtype, mx.floating)
        ]
        return str(max(floats, key=lambda weight: weight.size).dtype).rpartition(".")[2]

    @property
    def number_format(self) -> str:
        """All that shapes a stored cache entry, beside the checkpoint."""
        return self.dtype + (
            f" kv {self._settings.kv_bits}/{self._kv_group_size}" if self._kv_group_size else ""
        )

    def bytes_if_streamed(self) -> int | None:
        if not (experts := expert_bytes(self.model)):
            return None
        try:
            staging = staging_bytes(locate_experts(self.model, self.checkpoint))
        except MlxserveError:  # the flag will say how to convert it
            staging = 0
        return self.weight_bytes - experts + staging

    def check_fit(self) -> None:
        needed, capacity = self.weight_bytes, memory.capacity()
        if needed <= capacity:
            return
        advice = "Choose a smaller or more quantised model."
        if self.experts and self._settings.expert_cache_size:
            advice = "Lower --expert-cache-size, or choose a smaller model."
        elif not self.experts and (streamed := self.bytes_if_streamed()) and streamed <= capacity:
            advice = f"With --stream-experts it needs about {format_bytes(streamed)}."
        raise RequestError(
            f"{self.checkpoint.name} needs {format_bytes(needed)} of memory, "
            f"and {format_bytes(capacity)} can be used. {advice}",
            param="model",
            code="insufficient_memory",
        )

    def load(self, on_progress: Callable[[], None] = lambda: None) -> None:
        log.info("Loading %s (%s, %s)", self.checkpoint.name, format_bytes(self.weight_bytes), self.dtype)
        try:
            for weight in self._weights():  # one by one, so that a cast never holds two whole copies
                on_progress()
                eval_sync(weight)
                mx.clear_cache()
            if self.experts:
                self.experts.allocate()
        except Exception as error:
            raise MlxserveError(f"Cannot load {self.checkpoint.name}: {first_line(error)}") from error

    def prefill(self, state: ModelState, *rows: list[int]) -> None:
        """Only the state is evaluated, so the logits are never computed."""
        with self.experts.state_only() if self.experts else contextlib.nullcontext():
            state.forward(self.model, mx.array(rows))
        eval_sync(state.arrays())
        mx.clear_cache()

    def new_state(self) -> ModelState:
        return self._new_state(self._kv_group_size)

    def _new_state(self, kv_group_size: int | None) -> ModelState:
        caches = make_prompt_cache(self.model)
        if kv_group_size:
            caches = [
                QuantizedKVCache(kv_group_size, self._settings.kv_bits) if type(c) is KVCache else c
                for c in caches
            ]
        return ModelState(caches)

    def _choose_kv_group_size(self) -> int | None:
        """Found by trying, lazily: some attention, such as that with sinks, cannot read quantised keys."""
        for group_size in (64, 32):
            state = self._new_state(group_size)
            with contextlib.suppress(Exception):
                state.forward(self.model, mx.zeros((1, 2), mx.int32))
                if any(type(layer) is QuantizedKVCache for layer in state.layers):
                    return group_size
        log.warning("--kv-bits has no effect: no layer of %s can be quantised.", self.checkpoint.name)
        return None

    def _weights(self, *, with_experts: bool = True) -> list[mx.array]:
        layers = () if with_experts else expert_parameters(self.model).values()
        streamed = {name for layer in layers for name, _, _ in layer}
        return [weight for name, weight in tree_flatten(self.model.parameters()) if name not in streamed]

    def _choose_dtype(self, settings: Settings) -> mx.Dtype | None:
        if settings.dtype != "auto":
            dtype: mx.Dtype = getattr(mx, settings.dtype)
            return dtype
        if mx.default_device() != mx.cpu:
            return None
        # On a CPU, MLX uses BLAS for float32 alone.
        weights = self._weights(with_experts=not settings.stream_experts)
        widened = sum(w.size * 4 if mx.issubdtype(w.dtype, mx.floating) else w.nbytes for w in weights)
        if widened <= memory.capacity() * _FLOAT32_SHARE_OF_MEMORY:
            return mx.float32
        log.warning("float32 would take %s, so this model runs slowly on a CPU.", format_bytes(widened))
        return None

    def _cast(self, dtype: mx.Dtype) -> None:
        may_narrow = getattr(self.model, "cast_predicate", lambda _path: True)

        def cast(path: str, weight: mx.array) -> mx.array:
            wanted = mx.issubdtype(weight.dtype, mx.floating) and (dtype == mx.float32 or may_narrow(path))
            # On the CPU, since macOS kills GPU work that waits for a slow disk.
            return weight.astype(dtype, stream=mx.cpu) if wanted else weight

        self.model.update(tree_map_with_path(cast, self.model.parameters()))


def _is_filled(layer: Any) -> bool:
    """mlx-lm cannot merge a layer that borrows another's cache and leaves its own empty."""
    return (
        all(part is not None for part in layer.cache)
        if kind_of(layer) is Kind.RECURRENT
        else not layer.empty()
    )
