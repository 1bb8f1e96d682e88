"""Language models that mlx-vlm 0.8.6 has and mlx-lm lacks, made to look like mlx-lm's."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxserve.cache.adapters import AttentionAdapter, WindowAdapter
from mlxserve.cache.state import layers_in
from mlxserve.core.request import Json
from mlxserve.runner.lazy_weights import open_tensors
from mlxserve.system import extras

_CACHES = "mlx_vlm.models.cache"


def obstacle_in_mlx_vlm(config: Json) -> str | None:
    """Why an architecture that mlx-lm lacks cannot come from mlx-vlm either. None if it can."""
    lack = f"mlx-lm lacks its architecture ({config.get('model_type')})"
    if extras.lacks_mlx_vlm():
        return (
            f"{lack}. mlx-vlm has many more: run `{extras.mlx_vlm_install_command()}`, and restart the server"
        )
    try:
        family = importlib.import_module("mlx_vlm.utils").get_model_type(config)
        package = importlib.import_module(f"mlx_vlm.models.{family}")
        homes = (package, *(sys.modules[base.__module__] for base in package.Model.__mro__))
        language_model = next(home.LanguageModel for home in homes if hasattr(home, "LanguageModel"))
    except Exception:
        return f"{lack}, and mlx-vlm has no language model for it"
    # A model that denoises blocks of text brings its own loop, or says how long a block is.
    denoises = hasattr(language_model, "generate") or hasattr(package.ModelConfig, "canvas_length")
    if (
        denoises
        or config.get("is_encoder_decoder")
        or (config.get("text_config") or {}).get("is_encoder_decoder")
    ):
        return (
            f"{family} is not an autoregressive decoder, which writes each token from those before it alone"
        )
    return None


class VlmLanguageModel(nn.Module):  # type: ignore[misc]
    """Its tower and whatever else the checkpoint has are never read."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        # mlx-vlm would rewrite, in place, the header of a file that MLX cannot open.
        open_tensors(folder.glob("*.safetensors"))
        whole = importlib.import_module("mlx_vlm.utils").load_model(folder, lazy=True)
        self.language_model = whole.language_model
        overlapping = (
            each
            for each in self.modules()
            if type(each).__name__ == "Compressor" and getattr(each, "overlap", False)
        )
        self._overlapping_ratio = next((each.compress_ratio for each in overlapping), None)
        if predicate := getattr(self.language_model, "cast_predicate", None):
            self.cast_predicate = predicate
        for module in self.modules():
            if type(module).__name__ == "OffloadedNGramEmbedding":  # it would not notice a changed file
                module.__class__ = nn.Embedding
                del vars(module)["_source_weight"], vars(module)["_rows"]
        if glm := sys.modules.get("mlx_vlm.models.glm5_next.language"):
            # It would also keep prompts of up to 32,768 tokens expanded, at 64 times the memory.
            vars(glm)["_MAX_PROJECTED_PREFILL_TOKENS"] = 0

    def __call__(self, inputs: mx.array, cache: list[Any]) -> Any:
        return self.language_model(inputs, cache=cache).logits

    def make_cache(self) -> list[Any]:
        """mlx-vlm's two common caches are copies of mlx-lm's, so the same adapters serve them."""
        theirs = importlib.import_module(_CACHES)
        caches: list[Any] = theirs.make_prompt_cache(self.language_model)
        for layer in layers_in(caches):
            if type(layer) is theirs.RotatingKVCache and not layer.keep:
                layer.adapter = WindowAdapter
            elif type(layer) is theirs.KVCache and layer in caches:  # within a list, some stay empty
                layer.adapter = AttentionAdapter
            elif type(layer) is theirs.PoolingCache and layer.ratio == self._overlapping_ratio:
                layer.__class__ = _overlapping_pool()
        return caches


@cache
def _overlapping_pool() -> type:
    """DeepSeek V4 pools each window of four tokens with the one before it.

    mlx-vlm does so only within a pass, and so gives other results in chunks, or token by token. This cache
    hands over the last window again, and then drops what was pooled of it.
    """
    base: Any = importlib.import_module(_CACHES).PoolingCache

    class OverlappingPool(base):  # type: ignore[misc]
        last_window: tuple[mx.array, ...] = ()
        num_repeated = 0

        def accumulate_windows(self, *arguments: Any) -> tuple[Any, ...]:
            *windows, start = super().accumulate_windows(*arguments)
            self.num_repeated = int(bool(windows[0].size and self.last_window))
            if self.num_repeated:
                windows = [
                    mx.concatenate([last, new], axis=1)
                    for last, new in zip(self.last_window, windows, strict=True)
                ]
            if windows[0].size:
                self.last_window = tuple(mx.contiguous(part[:, -self.ratio :]) for part in windows)
            return *windows, start - self.num_repeated * self.ratio

        def update_and_fetch(self, pooled: mx.array) -> Any:
            return super().update_and_fetch(pooled[:, self.num_repeated :])

        @property
        def nbytes(self) -> int:
            return int(super().nbytes) + sum(part.nbytes for part in self.last_window)

    return OverlappingPool


@contextlib.contextmanager
def staying_lazy() -> Iterator[None]:
    """Some of these models evaluate in the middle of a pass, which would read all the weights before it."""
    functions = {name: getattr(mx, name) for name in ("eval", "async_eval")}
    vars(mx).update(dict.fromkeys(functions, lambda *_arrays: None))
    try:
        yield
    finally:
        vars(mx).update(functions)
