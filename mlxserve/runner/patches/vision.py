"""Changes for pictures, each of which lasts for one `with` block."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import mlx.core as mx
from mlx_lm.models.base import create_attention_mask


@contextmanager
def mended_gemma_tower(tower: Any) -> Iterator[None]:
    """mlx-vlm 0.8.6's Gemma 4 tower wastes memory and can overflow."""
    patches = tower.patch_embedder
    with (
        _wrapping([patches], "_position_embeddings", partial(_look_up_positions, patches)),
        _wrapping([tower.pooler], "_avg_pool_by_positions", _pool_in_float32),
    ):
        yield


def gemma_attending_both_ways(trunk: Any) -> AbstractContextManager[None]:
    """mlx-lm 0.32.2's Gemma 4 has only causal masks."""
    return _wrapping([trunk], "_make_masks", partial(_masks_for_a_picture, trunk))


def gemma3_attending_both_ways(trunk: Any) -> AbstractContextManager[None]:
    """mlx-lm 0.32.2's Gemma 3 has only causal masks, and no method that makes them."""
    return _wrapping(trunk.layers, "self_attn", partial(_attend_to_a_picture, trunk.window_size))


def rotating_with(rotate: Callable[..., mx.array], layers: Sequence[Any]) -> AbstractContextManager[None]:
    """mlx-lm 0.32.2's Qwen3.5 takes its positions from the cache, and has no M-RoPE."""
    return _wrapping(layers, "rope", rotate)


@contextmanager
def _wrapping(layers: Sequence[Any], name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Within the block, each layer's `name` calls `wrapper`, with the original as its first argument."""
    for layer in layers:
        vars(layer)[name] = partial(wrapper, getattr(layer, name))
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)[name]


def _look_up_positions(embedder: Any, _original: Any, positions: mx.array, _padding: mx.array) -> mx.array:
    """mlx-vlm multiplies the table by a one-hot array, which takes up to 2 GB. Our tiles have no padding."""
    table: mx.array = embedder.position_embedding_table
    return table[0, positions[..., 0]] + table[1, positions[..., 1]]


def _pool_in_float32(pool: Callable[..., Any], hidden: mx.array, *arguments: Any) -> Any:
    """The scaling that follows the pooling can overflow float16."""
    return pool(hidden.astype(mx.float32), *arguments)


def _masks_for_a_picture(
    trunk: Any, make_masks: Callable[..., list[Any]], hidden: mx.array, caches: list[Any]
) -> list[Any]:
    is_sliding = [layer.layer_type == "sliding_attention" for layer in trunk.layers]
    both_ways = _both_ways(hidden, caches[is_sliding.index(True)], trunk.window_size)
    return [
        both_ways if slides else mask
        for slides, mask in zip(is_sliding, make_masks(hidden, caches), strict=True)
    ]


def _attend_to_a_picture(window: int, attention: Any, hidden: mx.array, _mask: Any, cache: Any) -> Any:
    return attention(hidden, _both_ways(hidden, cache, window if attention.is_sliding else None), cache)


def _both_ways(hidden: mx.array, cache: Any, window: int | None) -> mx.array:
    """The mask for a pass of exactly one picture, whose tokens also attend to its later tokens.

    A sliding window limits only how far back they attend.
    """
    causal: mx.array = create_attention_mask(hidden, cache, window_size=window, return_array=True)
    width, num_keys = causal.shape[-2:]
    return causal | (mx.arange(num_keys) > mx.arange(num_keys - width, num_keys)[:, None])
