"""The weights of a model's own drafter: in the target's precision, and quantised if the target is."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxserve.cache.adapters import Arrays, flatten
from mlxserve.runner.drafters.target import Target
from mlxserve.runner.lazy_weights import (
    cast_floats,
    fill,
    read_in_slices,
    release_random_graph,
    weight_bytes_of,
)
from mlxserve.runner.patches.layers import patch_layers

_GROUP_SIZE = 64
_FEWEST_BITS = 4
# These layers are small, and a rounding error in one would pick another expert or token outright.
_NEVER_QUANTISED = ("gate", "shared_expert_gate", "centroids", "kernel_projection", "hidden_projection")


class DrafterWeights:
    def __init__(self, module: Any, tensors: Arrays, target: Target) -> None:
        """Gives `module` the tensors, which stay on disk until `load`. Raises if they do not fit it."""
        self._module = module
        self.dtype = target.model.dtype
        self._unquantised: Arrays = {}
        fill(module, cast_floats(tensors, getattr(mx, self.dtype)))
        if target.bits:
            bits = max(target.bits, _FEWEST_BITS)
            nn.quantize(module, _GROUP_SIZE, bits, class_predicate=self._select_for_quantising)
        module.eval()
        patch_layers(module)
        release_random_graph()

    @property
    def weight_bytes(self) -> int:
        return weight_bytes_of(self._module)

    def load(self) -> Iterator[None]:
        return read_in_slices(self._in_reading_order())

    def _select_for_quantising(self, path: str, layer: Any) -> bool:
        """A selected layer's original weight is remembered, so that `load` can read it first."""
        if not hasattr(layer, "to_quantized") or path.rpartition(".")[2] in _NEVER_QUANTISED:
            return False
        if layer.weight.shape[-1] % _GROUP_SIZE:
            return False
        self._unquantised[path] = layer.weight
        return True

    def _in_reading_order(self) -> Iterator[mx.array]:
        """A matrix is read before it is quantised, since macOS kills GPU work that waits for a slow disk."""
        for name, weight in flatten(self._module.parameters()).items():
            if (layer := name.rpartition(".")[0]) in self._unquantised:
                yield self._unquantised.pop(layer)
            yield weight
