"""A model in memory. mlx-lm or mlx-vlm loads it; we choose its precision."""

import contextlib
import logging
import tempfile
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_lm.models.cache import KVCache, QuantizedKVCache, make_prompt_cache
from mlx_lm.utils import load_adapters, load_model

from mlxserve.cache.adapters import RecurrentAdapter
from mlxserve.cache.arrays import eval_sync
from mlxserve.cache.state import ModelState
from mlxserve.config.settings import Settings
from mlxserve.errors import MlxserveError, first_line
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.shards import WEIGHTS
from mlxserve.runner import memory
from mlxserve.runner.experts.layout import ExpertLayer, expert_parameters, locate_tables
from mlxserve.runner.experts.streamer import ExpertStreamer
from mlxserve.runner.experts.tables import stream_tables
from mlxserve.runner.lazy_weights import read_in_slices, release_random_graph, weight_bytes_of
from mlxserve.runner.loading import check_architecture_config, is_in_mlx_lm, refuse_untrusted_code
from mlxserve.runner.patches.architectures import completed_config, model_classes
from mlxserve.runner.patches.layers import patch_layers
from mlxserve.runner.patches.mlx_vlm import VlmLanguageModel, staying_lazy
from mlxserve.runner.share import Share
from mlxserve.system.host import format_bytes

log = logging.getLogger(__name__)

_FLOAT32_SHARE_OF_MEMORY = 0.8
_TOKENS_THAT_FILL_EVERY_CACHE = 256  # some keep one entry for 128 tokens


class Model:
    """A model whose weights stay on disk until `load`."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings, share: Share | None = None) -> None:
        refuse_untrusted_code(checkpoint, settings)
        check_architecture_config(checkpoint)
        self.checkpoint = checkpoint
        self._settings = settings
        self.share = share or Share()
        try:
            self.module = _lazy_module(checkpoint, settings)
        except Exception as error:
            raise MlxserveError(f"Cannot load {checkpoint.name}: {first_line(error)}") from error
        if dtype := self._choose_dtype(settings):
            self._cast(dtype)
        self.share.cut(self.module)
        release_random_graph()
        self.is_from_mlx_vlm = isinstance(self.module, VlmLanguageModel)
        if not self.is_from_mlx_vlm:
            patch_layers(self.module)
        self._kv_group_size = self._choose_kv_group_size() if settings.kv_bits else None
        self.example_state = self.new_state()
        """A state whose one pass is never evaluated, so its shapes are known without reading a weight."""
        self.vocabulary_size = self._trace(self.example_state).shape[-1]
        self.footprint = self.example_state.footprint()
        self.experts: ExpertStreamer | None = None
        self.weight_bytes = weight_bytes_of(self.module)

    @cached_property
    def trunk(self) -> Any:
        """The module with the embedding table and the layers, or None if they have other names."""
        return next(
            (each for each in self.module.modules() if {"embed_tokens", "layers"} <= each.keys()), None
        )

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(adapter, RecurrentAdapter) for adapter in self.example_state.adapters)

    @cached_property
    def dtype(self) -> str:
        weights = self._weights(with_experts=False)
        floats = [weight for weight in weights if mx.issubdtype(weight.dtype, mx.floating)]
        return str(max(floats, key=lambda weight: weight.size).dtype).rpartition(".")[2]

    @property
    def number_format(self) -> str:
        """The precision of the cached numbers. A stored cache entry is valid only for the same format."""
        if not self._kv_group_size:
            return self.dtype
        return f"{self.dtype} kv {self._settings.kv_bits}/{self._kv_group_size}"

    @property
    def streamed_part(self) -> str:
        streamed, held = self.experts.num_layers if self.experts else 0, len(expert_parameters(self.module))
        return "its experts from disk" + (f" in {streamed} of {streamed + held} layers" if held else "")

    def stream_experts(self, layers: list[ExpertLayer]) -> None:
        """Leave these layers' experts on disk. Call it before `load`."""
        self.experts = ExpertStreamer(layers, self._settings.expert_cache_size)
        stream_tables(locate_tables(self.module, self.checkpoint))
        self.weight_bytes = weight_bytes_of(self.module) + self.experts.size
        state = self.new_state()
        self.experts.trace(lambda: self._trace(state), state.arrays)

    def load(self) -> Iterator[None]:
        """Read the weights, yielding after every few."""
        name, adapter = self.checkpoint.name, self.checkpoint.adapter
        name += f" with the adapter in {adapter.folder}" if adapter else ""
        log.info("Loading %s (%s, %s)", name, format_bytes(self.weight_bytes), self.dtype)
        if self._settings.dtype == "auto" and self.dtype != "float32" and mx.default_device() == mx.cpu:
            log.warning("There is no memory for float32, so this model runs slowly on a CPU.")
        if self.experts:
            log.info("Streaming %s.", self.streamed_part)
        try:
            yield from read_in_slices(self._weights())
            if self.experts:
                self.experts.allocate()
        except Exception as error:
            raise MlxserveError(f"Cannot load {self.checkpoint.name}: {first_line(error)}") from error

    def forward(self, inputs: mx.array, caches: list[Any], embeddings: mx.array | None = None) -> mx.array:
        """The one place where the model is called. The logits are lazy."""
        given = {} if embeddings is None else {"input_embeddings": embeddings}
        logits: mx.array = self.module(inputs, cache=caches, **given)
        return logits

    def state_only(self) -> contextlib.AbstractContextManager[None]:
        """Wrap a pass whose logits will not be evaluated, so that streaming reads no needless experts."""
        return self.experts.state_only() if self.experts else contextlib.nullcontext()

    def without_reads(self) -> contextlib.AbstractContextManager[None]:
        """Wrap passes that only try the model out. Streamed experts give zeros in them."""
        return self.experts.without_reads() if self.experts else contextlib.nullcontext()

    def interruptible(self, is_called_off: Callable[[], bool]) -> contextlib.AbstractContextManager[None]:
        """Wrap a pass that raises `Interrupted` at its next streamed layer, once it is called off."""
        return self.experts.interruptible(is_called_off) if self.experts else contextlib.nullcontext()

    def prefill(self, inputs: mx.array, state: ModelState) -> None:
        with self.state_only():
            self.forward(inputs, state.caches)
        eval_sync(state.arrays())

    def new_state(self) -> ModelState:
        return self._new_state(self._kv_group_size)

    def _trace(self, state: ModelState) -> mx.array:
        if not self.is_from_mlx_vlm:
            return self.forward(mx.zeros((1, 2), mx.int32), state.caches)
        with staying_lazy():
            return self.forward(mx.zeros((1, _TOKENS_THAT_FILL_EVERY_CACHE), mx.int32), state.caches)

    def _new_state(self, kv_group_size: int | None) -> ModelState:
        caches = make_prompt_cache(self.module)
        if kv_group_size:
            caches = [
                QuantizedKVCache(kv_group_size, self._settings.kv_bits) if type(c) is KVCache else c
                for c in caches
            ]
        return ModelState(caches)

    def _choose_kv_group_size(self) -> int | None:
        """Sizes are tried in a lazy pass: some attention, as with sinks, cannot read quantised keys."""
        for group_size in (64, 32):
            state = self._new_state(group_size)
            with contextlib.suppress(Exception):
                self._trace(state)
                if any(type(adapter.layer) is QuantizedKVCache for adapter in state.adapters):
                    return group_size
        log.warning("--kv-bits has no effect: no layer of %s can be quantised.", self.checkpoint.name)
        return None

    def _weights(self, *, with_experts: bool = True) -> list[mx.array]:
        layers = () if with_experts else expert_parameters(self.module).values()
        streamed = {name for layer in layers for name, _, _ in layer}
        return [weight for name, weight in tree_flatten(self.module.parameters()) if name not in streamed]

    def _choose_dtype(self, settings: Settings) -> mx.Dtype | None:
        is_on_cpu = mx.default_device() == mx.cpu
        if is_on_cpu and any(type(each).__name__ == "SwitchLinear" for each in self.module.modules()):
            if settings.dtype not in ("auto", "float32"):
                raise MlxserveError("On a CPU, MLX runs experts that are not quantised only in float32.")
            return mx.float32
        if settings.dtype != "auto":
            dtype: mx.Dtype = getattr(mx, settings.dtype)
            return dtype
        if not is_on_cpu:
            return None
        # On a CPU, MLX uses BLAS for float32 alone.
        weights = self._weights(with_experts=not settings.stream_experts)
        widened = sum(w.size * 4 if mx.issubdtype(w.dtype, mx.floating) else w.nbytes for w in weights)
        return mx.float32 if widened <= memory.capacity(settings) * _FLOAT32_SHARE_OF_MEMORY else None

    def _cast(self, dtype: mx.Dtype) -> None:
        may_narrow = getattr(self.module, "cast_predicate", lambda _path: True)

        def cast(path: str, weight: mx.array) -> mx.array:
            wanted = mx.issubdtype(weight.dtype, mx.floating) and (dtype == mx.float32 or may_narrow(path))
            # The cast runs on the CPU, since macOS kills GPU work that waits for a slow disk.
            return weight.astype(dtype, stream=mx.cpu) if wanted else weight

        self.module.update(tree_map_with_path(cast, self.module.parameters()))


def _lazy_module(checkpoint: Checkpoint, settings: Settings) -> Any:
    if not is_in_mlx_lm(checkpoint):
        with _without_stray_weights(checkpoint, "*.safetensors") as folder:
            return VlmLanguageModel(folder)
    with _without_stray_weights(checkpoint, WEIGHTS) as folder:
        module, _ = load_model(
            folder,
            lazy=True,
            model_config=completed_config(checkpoint),
            get_model_classes=model_classes,
            trust_remote_code=settings.trust_remote_code,
        )
    if checkpoint.adapter:
        load_adapters(module, str(checkpoint.adapter.folder)).eval()  # its layers begin with dropout on
    return module


@contextlib.contextmanager
def _without_stray_weights(checkpoint: Checkpoint, pattern: str) -> Iterator[Path]:
    """A library may take every file that fits its `pattern`, so it may get a folder of links."""
    found = sorted(checkpoint.folder.glob(pattern))
    if found == checkpoint.weight_files:
        yield checkpoint.folder
        return
    with tempfile.TemporaryDirectory(prefix="mlxserve-") as scratch:
        others = (file for file in checkpoint.folder.iterdir() if file not in found)
        links = {file.name: file for file in others if not file.name.endswith(".index.json")}
        links |= {f"model-{number}.safetensors": file for number, file in enumerate(checkpoint.weight_files)}
        for name, file in links.items():
            Path(scratch, name).symlink_to(file.absolute())
        yield Path(scratch)
