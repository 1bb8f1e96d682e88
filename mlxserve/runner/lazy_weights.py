"""Reading weights and giving them to a module. They stay on disk until they are evaluated."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.utils import infer_quant_config

from mlxserve.cache.adapters import Arrays, flatten
from mlxserve.cache.arrays import eval_sync

_BYTES_IN_A_SLICE = 64 * 2**20


def open_tensors(files: Iterable[Path]) -> Arrays:
    return {name: tensor for file in files for name, tensor in flatten(mx.load(str(file))).items()}


def cast_floats(tensors: Arrays, dtype: mx.Dtype) -> Arrays:
    """The cast runs on the CPU, since macOS kills GPU work that waits for a slow disk."""
    return {
        name: tensor.astype(dtype, stream=mx.cpu) if mx.issubdtype(tensor.dtype, mx.floating) else tensor
        for name, tensor in tensors.items()
    }


def fill(module: Any, tensors: Arrays) -> None:
    """Each layer is quantised as it was stored. Raises if a tensor is missing, or is left over."""

    def as_stored(path: str, layer: Any) -> Any:
        return f"{path}.scales" in tensors and infer_quant_config(path, layer, tensors)

    nn.quantize(module, class_predicate=as_stored)
    module.load_weights(list(tensors.items()))
    module.eval()
    release_random_graph()


def release_random_graph() -> None:
    """Call this after making layers, or the thread's random key keeps the graph of their initial weights."""
    mx.eval(mx.random.state)


def weights_of(module: Any) -> list[mx.array]:
    return list(flatten(module.parameters()).values())


def weight_bytes_of(module: Any) -> int:
    return sum(weight.nbytes for weight in weights_of(module))


def read_in_slices(weights: Iterable[mx.array]) -> Iterator[None]:
    """Read the weights from disk, yielding now and then so that other requests can step."""
    in_this_slice = 0
    for weight in weights:  # one by one, so that a cast never holds two whole copies
        eval_sync(weight)
        mx.clear_cache()
        in_this_slice += weight.nbytes
        if in_this_slice >= _BYTES_IN_A_SLICE:
            in_this_slice = 0
            yield
