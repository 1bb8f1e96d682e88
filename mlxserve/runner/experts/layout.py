"""Which modules hold routed experts, and where each expert lies in the checkpoint."""

import contextlib
import math
import re
import shlex
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxserve.cache.arrays import DTYPES
from mlxserve.errors import MlxserveError
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.tensorfile import TensorLocation, locate_tensors
from mlxserve.runner.loading import is_in_mlx_lm

# mlx-lm and mlx-vlm each have classes of these names. A subclass may compute in another way.
_SWITCH_MODULES = ("SwitchGLU", "SwitchMLP")
_SWITCH_LINEARS = ("SwitchLinear", "QuantizedSwitchLinear")
_SHARD_SPELLINGS = re.compile(r"shards\.|shard_")

Stored = tuple[Path, TensorLocation]
ExpertParameter = tuple[str, Any, str]
"""A parameter's full name, the projection that holds it, and its key there."""
Shape = tuple[tuple[tuple[int, ...], mx.Dtype], ...]
"""The shape and type of each tensor of one expert. Layers whose experts are alike can share memory."""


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

    @property
    def resident_bytes(self) -> int:
        """The memory of all its experts, if they are not streamed."""
        return self.experts * sum(math.prod(stack.shape) * stack.dtype.size for stack in self.stacks)

    @cached_property
    def expert_bytes(self) -> int:
        return sum(stack.stride for stack in self.stacks)


def expert_parameters(model: Any) -> dict[str, list[ExpertParameter]]:
    """The parameters of each switch module, by the module's path, from the first layer to the last."""
    return {
        path: [
            (f"{path}.{name}.{key}", projection, key)
            for name, projection in module.items()
            if type(projection).__name__ in _SWITCH_LINEARS
            for key, value in projection.items()
            if isinstance(value, mx.array)
        ]
        for path, module in reversed(model.named_modules())
        if _is_streamable(module)
    }


def _is_streamable(module: Any) -> bool:
    projections = {type(part).__name__ for part in module.values() if "Switch" in type(part).__name__}
    return type(module).__name__ in _SWITCH_MODULES and set() < projections <= set(_SWITCH_LINEARS)


def expert_bytes(model: Any) -> int:
    layers = expert_parameters(model).values()
    return sum(projection[key].nbytes for layer in layers for _, projection, key in layer)


def locate_experts(model: Any, checkpoint: Checkpoint) -> list[ExpertLayer]:
    parameters = expert_parameters(model)
    if not parameters:
        raise MlxserveError(
            f"{checkpoint.name} is a dense model, or its kind of experts cannot be streamed; "
            "drop --stream-experts."
        )
    stored = _renamed(
        _stored(checkpoint), [name for entries in parameters.values() for name, _, _ in entries]
    )
    modules = dict(model.named_modules())
    layers = []
    for module_path, entries in parameters.items():
        stacks = tuple(_locate_stack(checkpoint, stored, entry) for entry in entries)
        num_experts = len(stacks[-1].projection[stacks[-1].parameter])
        layers.append(ExpertLayer(modules[module_path], stacks, num_experts))
    return layers


def locate_tables(model: Any, checkpoint: Checkpoint) -> list[ExpertLayer]:
    """The shards of the n-gram embeddings. One that is not stored as the model holds it is left out."""
    tables = {path: module for path, module in model.named_modules() if hasattr(module, "shard_offsets")}
    stored = {_table_name(name): place for name, place in _stored(checkpoint).items()} if tables else {}
    located = []
    for path, table in tables.items():
        for number, shard in enumerate(table.shards):
            names = {key: _table_name(f"{path}.{number}.{key}") for key in shard.parameters()}
            for key, name in names.items():
                if joined := stored.get(_table_name(f"{path}.{key}")):
                    stored[name] = _rows_of(joined, table.shard_offsets[number], len(shard.weight))
            with contextlib.suppress(MlxserveError):
                stacks = tuple(
                    _locate_stack(checkpoint, stored, (name, shard, key)) for key, name in names.items()
                )
                located.append(ExpertLayer(shard, stacks, len(shard.weight)))
    return located


def _rows_of(tensor: Stored, first: int, count: int) -> Stored:
    file, at = tensor
    stride = at.size // at.shape[0]
    return file, replace(
        at, shape=(count, *at.shape[1:]), offset=at.offset + first * stride, size=count * stride
    )


def table_bytes(model: Any, checkpoint: Checkpoint) -> int:
    return sum(table.resident_bytes for table in locate_tables(model, checkpoint))


def _table_name(name: str) -> str:
    """The part of a tensor's name on which the converters agree."""
    return _SHARD_SPELLINGS.sub("", name.partition(".layers.")[2])


def _stored(checkpoint: Checkpoint) -> dict[str, Stored]:
    return {name: (path, at) for path in checkpoint.weight_files for name, at in locate_tensors(path).items()}


def _locate_stack(checkpoint: Checkpoint, stored: dict[str, Stored], parameter: ExpertParameter) -> Stack:
    name, projection, key = parameter
    if name not in stored:
        raise _not_in_mlx_layout(checkpoint, name)
    weight, (path, at) = projection[key], stored[name]
    if at.shape != weight.shape or not _is_readable(at.dtype, weight.dtype):
        raise _not_in_mlx_layout(checkpoint, name)
    stride = at.size // at.shape[0]
    return Stack(projection, key, path, at.offset, stride, DTYPES[at.dtype], weight.dtype, at.shape[1:])


def _renamed(stored: dict[str, Stored], names: list[str]) -> dict[str, Stored]:
    """Multimodal converters put the language model under a prefix of their own."""
    if names[0] in stored:
        return stored
    ours, layers, ending = names[0].partition(".layers.")
    for other in stored:
        if other.endswith(layers + ending):
            theirs = other.removesuffix(layers + ending)
            spelled = {name: theirs + name.removeprefix(ours) for name in names}
            if all(name in stored for name in spelled.values()):
                return {name: stored[spelling] for name, spelling in spelled.items()}
    return stored


def _is_readable(stored: str, wanted: mx.Dtype) -> bool:
    if (dtype := DTYPES.get(stored)) is None:
        return False
    return dtype == wanted or all(mx.issubdtype(each, mx.floating) for each in (dtype, wanted))


def _not_in_mlx_layout(checkpoint: Checkpoint, name: str) -> MlxserveError:
    target = shlex.quote(f"{checkpoint.name.rpartition('/')[2]}-mlx")
    converter = "mlx_lm" if is_in_mlx_lm(checkpoint) else "python -m mlx_vlm"
    return MlxserveError(
        f"The experts of {checkpoint.name} are not stored in MLX's layout (there is no {name}), "
        f"so they cannot be streamed. Convert it, adding -q for 4 bits, and serve {target}: "
        f"{converter}.convert --hf-path {shlex.quote(str(checkpoint.folder))} --mlx-path {target}"
    )
