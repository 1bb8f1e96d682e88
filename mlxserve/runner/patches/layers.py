"""Changes to the layers of mlx-lm 0.32.2.

| Patch | What mlx-lm lacks |
|---|---|
| `patch_layers` | Attention over several buffers, rolling back a gated delta layer, and `latent.py` |
| `install_taps` | The outputs of inner layers, which drafters read |
| `stream_experts`, `read_rows_with` | Experts and tables that stay on disk |
| `make_a_stage` | A pipeline that works with batched caches, and whose GPUs never wait for each other |

`runner.probe` checks `patch_layers` on each model as it loads.
"""

import copy
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import scaled_dot_product_attention
from mlx_lm.models.cache import CacheList
from mlx_lm.models.gated_delta import gated_delta_update

from mlxserve.runner.batch.attention import GroupedCache, GroupedKeys, attend_by_group
from mlxserve.runner.batch.padded import PaddedCache
from mlxserve.runner.batch.recurrent import Recurrence
from mlxserve.runner.patches import latent

_UPDATE_SIGNATURE = inspect.signature(gated_delta_update)
_TRANSFERS = ("recv", "recv_like", "send", "all_gather")


@dataclass
class _Recording:
    recurrences: list[Recurrence]
    convolution_inputs: list[mx.array] = field(default_factory=list)
    """The inputs since the last recurrence, which belong to the layer that is running."""


_recording: ContextVar[_Recording | None] = ContextVar("recording", default=None)
_tapped_outputs: ContextVar[dict[int, mx.array] | None] = ContextVar("tapped_outputs", default=None)


def patch_layers(model: Any) -> None:
    """An architecture imports both functions by name, so the names are replaced in its own module."""
    for layer in model.modules():
        namespace = _namespace_of(layer)
        if namespace.get("scaled_dot_product_attention") is scaled_dot_product_attention:
            namespace["scaled_dot_product_attention"] = _attend
        if namespace.get("gated_delta_update") is gated_delta_update:
            namespace["gated_delta_update"] = _update
        if type(layer) is nn.Conv1d:
            layer.__class__ = _RecordedConv1d
        if latent.is_latent_attention(layer):
            latent.watch_expansion(layer)


def uses_common_attention(model: Any) -> bool:
    return any(
        _namespace_of(layer).get("scaled_dot_product_attention") is _attend for layer in model.modules()
    )


@contextmanager
def recording(recurrences: list[Recurrence]) -> Iterator[None]:
    """Add each gated delta layer that runs within the block to `recurrences`."""
    token = _recording.set(_Recording(recurrences))
    try:
        yield
    finally:
        _recording.reset(token)


def install_taps(layers: Sequence[Any]) -> None:
    for layer in layers:
        if not getattr(layer, "is_tapped", False):
            layer.__class__ = _with_a_tap(layer.__class__)


@contextmanager
def tapping(layers: Sequence[Any]) -> Iterator[list[mx.array]]:
    """After the block, the list holds the output of each of `layers` in the pass that the block made."""
    outputs: list[mx.array] = []
    by_layer: dict[int, mx.array] = {}
    token = _tapped_outputs.set(by_layer)
    try:
        yield outputs
    finally:
        _tapped_outputs.reset(token)
    outputs += [by_layer[id(layer)] for layer in layers]


def stream_experts(module: Any, projections: list[Any], run: Callable[..., mx.array]) -> None:
    """`run` gets the module's own function, its input and the experts that were chosen.

    The projections move to a copy of the module, so that no model can go round `run` to the wrong experts.
    """
    original = copy.copy(module)
    for name in [name for name, part in module.items() if any(part is each for each in projections)]:
        del module[name]
    module.__class__, module.stream = _streamed(module.__class__), partial(run, original)


def read_rows_with(table: Any, run: Callable[..., mx.array]) -> None:
    """`run` gets the table's own function and the rows that are wanted."""
    table.__class__, table.stream = (
        _read_by_rows(table.__class__),
        partial(run, partial(type(table).__call__, table)),
    )


def make_a_stage(trunk: Any) -> None:
    trunk.__class__ = _as_a_stage(trunk.__class__)


@cache
def _streamed(base: type) -> type:
    """A subclass rather than a replacement, since some models hang other parts on the module."""

    def call(
        module: Any,
        x: mx.array,
        indices: mx.array,
        weights: Any = None,
        shared: Any = None,
        residual: Any = None,
    ) -> Any:
        routed = module.stream(x, indices)
        # mlx-vlm's module can also weigh and sum its experts' outputs.
        return module._combine(routed, weights, shared, residual) if hasattr(module, "_combine") else routed

    return type(base.__name__, (base,), {"__call__": call})


@cache
def _read_by_rows(base: type) -> type:
    return type(base.__name__, (base,), {"__call__": lambda table, indices: table.stream(indices)})


@cache
def _as_a_stage(base: Any) -> type:
    def call(trunk: Any, inputs: mx.array, cache: Any = None, *others: Any, **options: Any) -> Any:
        # mlx-lm ties its send to the last cache's `keys`. Our shared caches have none, so give them a dummy.
        last = cache[-1][0] if isinstance(cache[-1], CacheList) else cache[-1]
        if isinstance(last, GroupedCache | PaddedCache):
            vars(last)["keys"] = mx.zeros(1)
        with _waiting_for_each_transfer():
            return base.__call__(trunk, inputs, cache, *others, **options)

    return type(base.__name__, (base,), {"__call__": call, "__module__": base.__module__})


@contextmanager
def _waiting_for_each_transfer() -> Iterator[None]:
    """macOS aborts GPU work that waits about 5 seconds, so none is submitted until its input has arrived.

    This also makes every rank do every transfer, in the same order, even in a pass whose output is unused.
    """

    def waited_for(transfer: Callable[..., mx.array], *arguments: Any, **options: Any) -> mx.array:
        mx.eval(result := transfer(*arguments, **options))
        return result

    transfers = {name: getattr(mx.distributed, name) for name in _TRANSFERS}
    vars(mx.distributed).update({name: partial(waited_for, each) for name, each in transfers.items()})
    try:
        yield
    finally:
        vars(mx.distributed).update(transfers)


@cache
def _with_a_tap(base: Any) -> type:
    def call(layer: Any, *arguments: Any, **options: Any) -> Any:
        output = base.__call__(layer, *arguments, **options)
        if (by_layer := _tapped_outputs.get()) is not None:
            by_layer[id(layer)] = output[0] if isinstance(output, tuple) else output
        return output

    return type(base.__name__, (base,), {"__call__": call, "__module__": base.__module__, "is_tapped": True})


def _namespace_of(layer: Any) -> dict[str, Any]:
    return getattr(sys.modules.get(type(layer).__module__), "__dict__", {})


def _attend(
    queries: mx.array, keys: Any, values: Any, cache: Any, scale: float, mask: Any, sinks: Any = None
) -> Any:
    if isinstance(keys, GroupedKeys):
        return attend_by_group(scaled_dot_product_attention, queries, keys, mask, scale=scale, sinks=sinks)
    if (
        sinks is None
        and (output := latent.attend_unexpanded(queries, keys, values, cache, scale, mask)) is not None
    ):
        return output
    return scaled_dot_product_attention(queries, keys, values, cache, scale, mask, sinks)


def _update(*arguments: Any, **options: Any) -> Any:
    if recorded := _recording.get():
        named = _UPDATE_SIGNATURE.bind(*arguments, **options).arguments
        recorded.recurrences.append(Recurrence(recorded.convolution_inputs, gated_delta_update, named))
        recorded.convolution_inputs = []
    return gated_delta_update(*arguments, **options)


class _RecordedConv1d(nn.Conv1d):  # type: ignore[misc]
    def __call__(self, inputs: mx.array) -> Any:
        if recorded := _recording.get():
            recorded.convolution_inputs.append(inputs)
        return super().__call__(inputs)
