"""Narrow passes on latent attention, as in DeepSeek, GLM-4.7-Flash and Kimi.

Their cache holds one small vector for each token. In any pass of more than one token, mlx-lm 0.32.2 expands
all of those into keys and values for every head. For a few tokens it is far cheaper to project the queries
into the cache's space instead, and the result is the same. The expansion is lazy, so it costs nothing if it
is not used.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

import mlx.core as mx
from mlx_lm.models.base import create_causal_mask

from mlxserve.engine.sizes import EXPANDING_WIDTH


@dataclass
class _Expansion:
    """What the layer that is running has made of its cache."""

    attention: Any
    latent: mx.array | None = None
    keys: mx.array | None = None
    values: mx.array | None = None


_expansion: ContextVar[_Expansion | None] = ContextVar("expansion", default=None)


def is_latent_attention(layer: Any) -> bool:
    return "embed_q" in layer and "unembed_out" in layer


def watch_expansion(attention: Any) -> None:
    attention.__class__ = _watched(attention.__class__)
    for projection in (attention.embed_q, attention.unembed_out):
        projection.__class__ = _noted(projection.__class__)


def expansion_size(attention: Any) -> int:
    """How many numbers a wide pass makes of each token in the cache."""
    latent = mx.zeros((1, 1, 1, attention.embed_q.weight.shape[1]))
    return int(attention.embed_q(latent, transpose=False).size + attention.unembed_out(latent).size)


def attend_unexpanded(
    queries: mx.array, keys: Any, values: Any, cache: Any, scale: float, mask: Any
) -> mx.array | None:
    """None unless this is a narrow pass on latent attention, in a form that is known here."""
    made = _expansion.get()
    if not made or made.latent is None or values is not made.values or queries.shape[2] >= EXPANDING_WIDTH:
        return None
    attention, latent, (rows, heads, width, _) = made.attention, made.latent, queries.shape
    if keys is not made.keys:
        if not type(attention).__module__.endswith(".mistral4") or cache is None:
            return None
        queries, rotated = mx.split(queries, [attention.qk_nope_head_dim], axis=-1)
        mask = _scores_of_positions(rotated * scale, cache.state[1][:, :, : latent.shape[2]], mask)
    # All heads read the same entries, so they go through as the queries of one head.
    output = mx.fast.scaled_dot_product_attention(
        attention.embed_q(queries).reshape(rows, 1, heads * width, -1),
        latent,
        latent,
        scale=scale,
        mask=mask.reshape(rows, 1, heads * width, -1),
    )
    unembedded: mx.array = attention.unembed_out(output.reshape(rows, heads, width, -1))
    return unembedded


def _scores_of_positions(queries: mx.array, keys: mx.array, mask: Any) -> mx.array:
    """Mistral 4 joins the rotated part to its keys. The others pass that part's scores as their mask."""
    width, scores = queries.shape[2], queries @ keys.swapaxes(-1, -2)
    visible = mask if isinstance(mask, mx.array) else create_causal_mask(width, keys.shape[2] - width)
    return mx.where(visible, scores, mx.finfo(scores.dtype).min)


@cache
def _watched(base: Any) -> type:
    def call(attention: Any, *arguments: Any, **options: Any) -> Any:
        token = _expansion.set(_Expansion(attention))
        try:
            return base.__call__(attention, *arguments, **options)
        finally:
            _expansion.reset(token)

    return type(base.__name__, (base,), {"__call__": call, "__module__": base.__module__})


@cache
def _noted(base: Any) -> type:
    def call(projection: Any, x: mx.array, transpose: bool = True) -> Any:
        output = base.__call__(projection, x, transpose)
        if (made := _expansion.get()) and not transpose:
            made.latent, made.keys = x, output
        elif made and x is made.latent:
            made.values = output
        return output

    return type(base.__name__, (base,), {"__call__": call})
