"""MLX arrays as bytes, and back."""

from typing import Any, cast

import mlx.core as mx
import numpy as np

from mlxserve.models.tensorfile import RawTensor

DTYPES = {
    "F32": mx.float32, "F16": mx.float16, "BF16": mx.bfloat16, "BOOL": mx.bool_,
    "U8": mx.uint8, "U16": mx.uint16, "U32": mx.uint32, "U64": mx.uint64,
    "I8": mx.int8, "I16": mx.int16, "I32": mx.int32, "I64": mx.int64,
}  # fmt: skip


def eval_sync(*arrays: Any) -> None:
    """Evaluate what will be kept. On Metal, `eval` can return before a failure is known."""
    mx.eval(*arrays)
    mx.synchronize()


def memory_of(array: mx.array) -> memoryview:
    """A view, not a copy, of an evaluated and contiguous array. On a Mac the GPU shares these bytes."""
    return memoryview(cast(Any, array)).cast("B") if array.size else memoryview(b"")


def to_raw(arrays: dict[str, mx.array]) -> dict[str, RawTensor]:
    arrays = {key: mx.contiguous(array) for key, array in arrays.items()}
    mx.eval(arrays)  # all at once, since each evaluation is a round trip to the GPU
    names = {str(dtype): name for name, dtype in DTYPES.items()}
    return {
        key: RawTensor(names[str(each.dtype)], each.shape, memory_of(each)) for key, each in arrays.items()
    }


def from_raw(tensor: RawTensor) -> mx.array:
    if not len(tensor.data):
        return mx.zeros(tensor.shape, DTYPES[tensor.dtype])
    return mx.array(np.frombuffer(tensor.data, np.uint8)).view(DTYPES[tensor.dtype]).reshape(tensor.shape)
