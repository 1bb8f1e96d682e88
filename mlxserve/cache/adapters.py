"""One adapter for each kind of mlx-lm cache: how to save a layer, fill it again and take tokens back."""

import copy
import math
from typing import Any, ClassVar

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map, tree_unflatten
from mlx_lm.models.cache import ArraysCache, KVCache, QuantizedKVCache, RotatingKVCache

from mlxserve.cache.footprint import LayerFootprint

Arrays = dict[str, mx.array]
"""Keyed by each array's place in a nested structure, as in "0.1"."""

TOKEN_AXIS = 2


def flatten(tree: Any) -> Arrays:
    return {place: value for place, value in tree_flatten(tree) if isinstance(value, mx.array)}


def arrays_within(value: Any) -> list[mx.array]:
    """Unlike `flatten`, this also looks into the attributes of objects."""
    if isinstance(value, mx.array):
        return [value]
    if hasattr(value, "__dict__") and not callable(value):
        return arrays_within(vars(value))
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [array for part in parts for array in arrays_within(part)]


def empty_entries(like: mx.array, tokens: int, rows: int = 1) -> mx.array:
    return mx.zeros((rows, like.shape[1], tokens, like.shape[3]), like.dtype)


def joined(parts: list[mx.array], num_empty: int) -> mx.array:
    """Entries one after another, and then room for `num_empty` more. Only the result takes memory."""
    rows, heads, _, width = parts[0].shape
    room = mx.broadcast_to(mx.zeros((), parts[0].dtype), (rows, heads, num_empty, width))
    return mx.concatenate([*parts, room] if num_empty else parts, axis=TOKEN_AXIS)


class Adapter:
    kind: ClassVar[str]

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def arrays(self) -> list[mx.array]:
        """This includes metadata, which if left unevaluated grows a graph that holds a buffer per step."""
        return list(flatten(self.layer.state).values())

    def footprint(self) -> LayerFootprint:
        """The layer must have seen a pass, though that need not have been evaluated."""
        growing = [array for array in self.arrays() if array.ndim > 2 and array.size]
        per_token = sum(array.nbytes // array.shape[-2] for array in growing)
        return LayerFootprint(bytes_per_token=per_token, max_tokens=getattr(self.layer, "max_size", None))


class KeyValueAdapter(Adapter):
    """A layer with keys and values for each token that it still attends to."""

    @property
    def window(self) -> int | None:
        return None

    def read(self) -> Any:
        """The keys and values, oldest first, or None. Each is an array, or three if they are quantised."""
        raise NotImplementedError

    def write(self, entries: Any, length: int) -> None:
        """Hold `entries`, as a layer that has seen `length` tokens."""
        raise NotImplementedError

    def rollback(self, count: int) -> None:
        """Forget `count` tokens of the last pass."""
        raise NotImplementedError

    def restore(self, arrays: Arrays, length: int) -> None:
        self.write(tree_unflatten(list(arrays.items())), length)

    def blank(self, example: Adapter, length: int, capacity: int) -> None:
        """Hold zeros, as a layer that has seen `length` tokens. `example` knows the shapes."""
        size = min(length, self.window) if self.window else capacity
        if isinstance(example, KeyValueAdapter) and (entries := example.read()):
            self.write(tree_map(lambda like: empty_entries(like, size), entries), length)

    def clear(self) -> None:
        self.layer.keys = self.layer.values = None
        self.layer.offset = 0


class AttentionAdapter(KeyValueAdapter):
    """A layer that keeps every token, so that any prefix can be cut out without a snapshot."""

    kind = "full attention"

    def read(self) -> Any:
        layer = self.layer
        if layer.empty() or layer.offset == self.capacity:
            return None if layer.empty() else (layer.keys, layer.values)
        return tree_map(lambda buffer: buffer[:, :, : layer.offset], (layer.keys, layer.values))

    def write(self, entries: Any, length: int) -> None:
        self.layer.keys, self.layer.values = entries
        self.layer.offset = length

    def rollback(self, count: int) -> None:
        self.layer.trim(count)

    @property
    def capacity(self) -> int | None:
        """How many tokens the layer's buffers can hold. None while it has no buffer of its own."""
        keys = self.layer.keys
        return (
            None if keys is None else int((keys if isinstance(keys, mx.array) else keys[0]).shape[TOKEN_AXIS])
        )

    def grow(self, tokens: int) -> Any:
        """Move to buffers for `tokens`. Returns them, not yet evaluated."""
        length = self.layer.offset
        buffers = tree_map(lambda entries: joined([entries], tokens - length), self.read())
        self.write(buffers, length)
        return buffers


class WindowAdapter(KeyValueAdapter):
    kind = "sliding window"

    @property
    def window(self) -> int:
        return int(self.layer.max_size)

    def read(self) -> Any:
        return None if self.layer.empty() else self._entries_before(0)

    def write(self, entries: Any, length: int) -> None:
        self.layer.keys, self.layer.values = entries
        self.layer.offset, self.layer._idx = length, self.layer.keys.shape[TOKEN_AXIS]

    def rollback(self, count: int) -> None:
        if count >= self.layer.offset:
            self.clear()
        else:
            self.write(self._entries_before(count), self.layer.offset - count)

    def shrink(self) -> None:
        """Drop what is outside the window. After a wide pass, the layer still holds all of that pass."""
        if not self.layer.empty() and self.layer.keys.shape[TOKEN_AXIS] > self.window:
            self.write(tree_map(mx.contiguous, self.read()), self.layer.offset)

    def clear(self) -> None:
        super().clear()
        self.layer._idx = 0

    def _entries_before(self, count: int) -> tuple[mx.array, mx.array]:
        """The window as it stood `count` tokens ago.

        A pass keeps the last `window - 1` entries from before it, and no later token looks further back.
        """
        size = min(self.window, self.layer.offset - count)

        def cut(buffer: mx.array) -> mx.array:
            ordered = self.layer._temporal_order(buffer)
            end = ordered.shape[TOKEN_AXIS] - count
            kept = ordered[:, :, max(0, end - size) : end]
            # RotatingKVCache expects a full buffer. The padded slot is the next one that it overwrites.
            return mx.pad(kept, [(0, 0), (0, 0), (size - end, 0), (0, 0)]) if end < size else kept

        return cut(self.layer.keys), cut(self.layer.values)


class RecurrentAdapter(Adapter):
    """A state of fixed size, which exists only between passes."""

    kind = "recurrent"

    def read(self) -> list[mx.array | None]:
        return list(self.layer.cache)

    def restore(self, arrays: Arrays, _length: int) -> None:
        for place, array in arrays.items():
            self.layer.cache[int(place)] = array

    def footprint(self) -> LayerFootprint:
        return LayerFootprint(fixed_bytes=sum(array.nbytes for array in self.arrays()))


class OpaqueAdapter(Adapter):
    """A class that we know nothing about: it can be copied, and no more."""

    kind = "other"

    def arrays(self) -> list[mx.array]:
        return arrays_within(self.layer)

    def footprint(self) -> LayerFootprint:
        """mlx-vlm's caches say how they grow: by `step` tokens at a time."""
        if not (profile := getattr(self.layer, "memory_profile", lambda _tokens: None)(1)):
            return super().footprint()
        per_token = math.ceil(profile.bytes_per_token)
        return LayerFootprint(profile.fixed_bytes + profile.step * per_token, per_token)

    def copy_attributes(self) -> dict[str, Any]:
        return dict(copy.deepcopy(vars(self.layer)))

    def set_attributes(self, attributes: dict[str, Any]) -> None:
        vars(self.layer).update(copy.deepcopy(attributes))


def adapter_for(layer: Any) -> Adapter:
    """Layers are matched by exact type, since a subclass may keep more than its adapter would save.

    A layer of another library can name its adapter.
    """
    if type(layer) in (KVCache, QuantizedKVCache):
        return AttentionAdapter(layer)
    if type(layer) is RotatingKVCache and not layer.keep:
        return WindowAdapter(layer)
    if type(layer) is ArraysCache:
        return RecurrentAdapter(layer)
    adapter: type[Adapter] = getattr(layer, "adapter", OpaqueAdapter)
    return adapter(layer)
