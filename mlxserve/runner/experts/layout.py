"""Which modules hold routed experts, and where each expert lies in the checkpoint."""

import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchGLU, SwitchLinear, SwitchMLP

from mlxserve.cache.arrays import DTYPES
from mlxserve.errors import MlxserveError
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.tensorfile import TensorLocation, read_header

Stored = tuple[Path, TensorLocation]
Shape = tuple[tuple[tuple[int, ...], mx.Dtype], ...]
"""Of one expert, tensor by tensor. Layers of one shape can share memory."""


@dataclass(frozen=True, eq=False)
class Stack:
    """One parameter of one projection, for all of a layer's experts."""

    projection: Any
    parameter: str
    file: Path
    offset: int
    stride: int
    """Bytes from one expert to the next in the file."""
    stored_dtype: mx.Dtype
    dtype: mx.Dtype
    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class ExpertLayer:
    module: Any
    stacks: tuple[Stack, ...]
    experts: int

    @cached_property
    def needs_cast(self) -> bool:
        return any(stack.dtype != stack.stored_dtype for stack in self.stacks)

    @property
    def shape(self) -> Shape:
        return tuple((stack.shape, stack.stored_dtype) for stack in self.stacks)

    @cached_property
    def expert_bytes(self) -> int:
        return sum(stack.stride for stack in self.stacks)


def expert_parameters(model: Any) -> dict[Any, list[tuple[str, Any, str]]]:
    """For each switch module's path: the full name, the projection and the key of each of its parameters."""
    return {
        path: [
            (f"{path}.{name}.{key}", projection, key)
            for name, projection in module.items()
            if isinstance(projection, SwitchLinear | QuantizedSwitchLinear)
            for key, value in projection.items()
            if isinstance(value, mx.array)
        ]
        for path, module in model.named_modules()
        if isinstance(module, SwitchGLU | SwitchMLP)
    }


def expert_bytes(model: Any) -> int:
    return sum(
        projection[key].nbytes for layer in expert_parameters(model).values() for _, projection, key in layer
    )


def locate_experts(model: Any, checkpoint: Checkpoint) -> list[ExpertLayer]:
    parameters = expert_parameters(model)
    if not parameters:
        raise MlxserveError(
            f"{checkpoint.name} is a dense model, or has no switch layers of experts; drop --stream-experts."
        )
    stored: dict[str, Stored] = {}
    for path in checkpoint.weight_files:
        with path.open("rb") as file:
            stored |= {name: (path, at) for name, at in read_header(file)[1].items()}
    stored = _renamed(stored, [name for entries in parameters.values() for name, _, _ in entries])
    modules = dict(model.named_modules())
    layers = []
    for module_path, entries in parameters.items():
        stacks = []
        for name, projection, key in entries:
            weight, found = projection[key], stored.get(name)
            if not found or found[1].shape != weight.shape or not _is_readable(found[1].dtype, weight.dtype):
                raise _not_in_mlx_layout(checkpoint, name)
            path, at = found
            stride = at.size // at.shape[0]
            stacks.append(
                Stack(projection, key, path, at.offset, stride, DTYPES[at.dtype], weight.dtype, at.shape[1:])
            )
        layers.append(ExpertLayer(modules[module_path], tuple(stacks), experts=weight.shape[0]))
    return layers


def _renamed(stored: dict[str, Stored], names: list[str]) -> dict[str, Stored]:
    """Multimodal converters put the language model under a prefix of their own."""
    ours, layers, ending = names[0].partition(".layers.")
    for other in stored if names[0] not in stored else ():
        if other.endswith(layers + ending):
            theirs = other.removesuffix(layers + ending)
            spelled = {name: theirs + name.removeprefix(ours) for name in names}
            if all(name in stored for name in spelled.values()):
                return {name: stored[spelling] for name, spelling in spelled.items()}
    return stored


def _is_readable(stored: str, wanted: mx.Dtype) -> bool:
    dtype = DTYPES.get(stored)
    return dtype is not None and (
        dtype == wanted or all(mx.issubdtype(d, mx.floating) for d in (dtype, wanted))
    )


def _not_in_mlx_layout(checkpoint: Checkpoint, name: str) -> MlxserveError:
    target = shlex.quote(f"{checkpoint.name.rpartition('/')[2]}-mlx")
    return MlxserveError(
        f"The experts of {checkpoint.name} are not stored in MLX's layout (there is no {name}), "
        f"so they cannot be streamed. Convert it, adding -q for 4 bits, and serve {target}: "
        f"mlx_lm.convert --hf-path {shlex.quote(str(checkpoint.folder))} --mlx-path {target}"
    )
