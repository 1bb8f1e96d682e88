"""The weights of a model's own drafter: in the target's precision, and quantised if the target is."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.utils import infer_quant_config

from mlxserve.cache.adapters import Arrays, flatten
from mlxserve.models.drafters import DrafterSpec
from mlxserve.runner import hooks
from mlxserve.runner.drafters.target import Target
from mlxserve.runner.model import read_in_slices

_GROUP_SIZE = 64
_FEWEST_BITS = 4
# They are small, and a rounding in them picks another expert or token outright.
_NEVER_QUANTISED = ("gate", "shared_expert_gate", "centroids", "kernel_projection", "hidden_projection")


def read_tensors(spec: DrafterSpec) -> Arrays:
    """They are lazy."""
    tensors: Arrays = {}
    for file in spec.files:
        tensors.update(mx.load(str(file)))  # type: ignore[arg-type]
    return tensors


class DrafterWeights:
    def __init__(self, module: Any, tensors: Arrays, target: Target) -> None:
        """Gives `module` the tensors, which stay on disk until `load`. Raises if they do not fit it."""
        self._module = module
        self.dtype = target.model.dtype
        self._unquantised: Arrays = {}
        dtype = getattr(mx, self.dtype)

        def as_stored(path: str, layer: Any) -> Any:
            return f"{path}.scales" in tensors and infer_quant_config(path, layer, tensors)

        def cast(tensor: mx.array) -> mx.array:
            return tensor.astype(dtype, stream=mx.cpu) if mx.issubdtype(tensor.dtype, mx.floating) else tensor

        nn.quantize(module, class_predicate=as_stored)
        module.load_weights([(name, cast(tensor)) for name, tensor in tensors.items()])
        if target.bits:
            nn.quantize(
                module, _GROUP_SIZE, max(target.bits, _FEWEST_BITS), class_predicate=self._take_if_large
            )
        module.eval()
        hooks.install(module)
        mx.eval(mx.random.state)  # see `Model`

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in flatten(self._module.parameters()).values())

    def load(self) -> Iterator[None]:
        return read_in_slices(self._in_reading_order())

    def _take_if_large(self, path: str, layer: Any) -> bool:
        is_matrix = hasattr(layer, "to_quantized")
        if (
            not is_matrix
            or path.rpartition(".")[2] in _NEVER_QUANTISED
            or layer.weight.shape[-1] % _GROUP_SIZE
        ):
            return False
        self._unquantised[path] = layer.weight
        return True

    def _in_reading_order(self) -> Iterator[mx.array]:
        """A matrix is read before it is quantised, since macOS kills GPU work that waits for a slow disk."""
        for name, weight in flatten(self._module.parameters()).items():
            if (layer := name.rpartition(".")[0]) in self._unquantised:
                yield self._unquantised.pop(layer)
            yield weight
