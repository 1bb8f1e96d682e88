"""Giving a module of our own making its weights. They stay on disk until they are evaluated."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.utils import infer_quant_config

from mlxserve.cache.adapters import Arrays


def cast_floats(tensors: Arrays, dtype: mx.Dtype) -> Arrays:
    """On the CPU, since macOS kills GPU work that waits for a slow disk."""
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
    mx.eval(mx.random.state)  # see `Model`
