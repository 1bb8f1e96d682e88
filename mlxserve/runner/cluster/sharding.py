"""Splitting a model with mlx-lm's `pipeline` and `shard`, and saying why one cannot be split."""

import itertools
from typing import Any, Literal

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.models.pipeline import PipelineMixin

from mlxserve.errors import MlxserveError, first_line
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.runner.lazy_weights import weight_bytes_of
from mlxserve.runner.patches.layers import make_a_stage
from mlxserve.runner.share import Share

Method = Literal["pipeline", "tensor"]

_HEAD_COUNTS = (
    "num_attention_heads",
    "num_key_value_heads",
    "linear_num_key_heads",
    "linear_num_value_heads",
)
_MOST_RANKS_SUGGESTED = 8


class Shard(Share):
    def __init__(
        self, checkpoint: Checkpoint, group: Any, methods: tuple[Method, ...], capacities: tuple[int, ...]
    ) -> None:
        """The first of `methods` that the model allows is used, so every rank chooses the same one."""
        self._checkpoint, self._group = checkpoint, group
        self._methods, self._capacities = methods, capacities
        self._method: Method | None = None

    def cut(self, module: Any) -> None:
        obstacles = {
            "pipeline": self._obstacle_to_a_pipeline(module),
            "tensor": self._obstacle_to_tensors(module),
        }
        self._method = next((method for method in self._methods if not obstacles[method]), None)
        if not self._method:
            reasons = [f"by {method}, {obstacles[method]}" for method in self._methods]
            other = next((method for method, obstacle in obstacles.items() if not obstacle), None)
            advice = f"--shard {other} would work." if other else self._advice(module)
            raise self._refusal("; ".join(reasons), advice)
        if self._method == "pipeline":
            self._cut_layers(module)
        else:
            self._cut_tensors(module)

    def all_agree(self, is_true: bool) -> bool:
        if self._method == "pipeline":  # a stage is probed by itself
            return is_true
        votes = mx.distributed.all_sum(mx.array(int(is_true)), group=self._group, stream=mx.cpu)
        return bool(votes.item() == self._group.size())

    def connect(self, module: Any) -> None:
        if self._method == "pipeline":
            trunk = _pipeline_of(module)
            trunk.pipeline_rank, trunk.pipeline_size = self._group.rank(), self._group.size()
            make_a_stage(trunk)

    def _obstacle_to_a_pipeline(self, module: Any) -> str | None:
        if (trunk := _pipeline_of(module)) is None:
            return f"mlx-lm has none for {self._checkpoint.config.get('model_type')}"
        return f"it has only {len(trunk.layers)} layers" if len(trunk.layers) < self._group.size() else None

    def _obstacle_to_tensors(self, module: Any) -> str | None:
        if not hasattr(module, "shard"):
            return f"mlx-lm cannot shard {self._checkpoint.config.get('model_type')}"
        uneven = self._uneven_heads(self._group.size())
        return f"its heads do not divide by {self._group.size()} ({uneven})" if uneven else None

    def _uneven_heads(self, num_ranks: int) -> str:
        """mlx-lm does not check, and some uneven splits would run, with wrong numbers."""
        config = self._checkpoint.text_config
        counts = {name: count for name in _HEAD_COUNTS if (count := config.get(name))}
        copies_kv_heads = self._checkpoint.family.startswith("qwen3_5")
        if copies_kv_heads and num_ranks % counts.get("num_key_value_heads", 1) == 0:
            counts.pop("num_key_value_heads", None)  # mlx-lm gives several ranks a copy of each head
        return ", ".join(f"{name} is {count}" for name, count in counts.items() if count % num_ranks)

    def _advice(self, module: Any) -> str:
        sizes = [str(size) for size in range(2, _MOST_RANKS_SUGGESTED + 1) if not self._uneven_heads(size)]
        if hasattr(module, "shard") and sizes:
            return f"--shard tensor would work on {' or '.join(sizes)} Macs."
        return "Run it on one Mac, or choose another family, such as Qwen3.5."

    def _cut_layers(self, module: Any) -> None:
        trunk = _pipeline_of(module)
        layer_bytes = [weight_bytes_of(layer) for layer in trunk.layers]
        on_every_rank = weight_bytes_of(module) - sum(layer_bytes)
        rooms = [capacity - on_every_rank for capacity in self._capacities]
        trunk.pipeline(self._group, split_layers(layer_bytes, rooms))
        self.description = f"layers {trunk.start_idx + 1} to {trunk.end_idx} of {len(layer_bytes)}"
        # Until `connect`, the stage runs as a small model of its own, so that it can be probed alone.
        trunk.pipeline_rank, trunk.pipeline_size = 0, 1

    def _cut_tensors(self, module: Any) -> None:
        try:
            module.shard(self._group)
            module(mx.zeros((1, 2), mx.int32), cache=make_prompt_cache(module))  # never evaluated
        except Exception as error:
            detail = first_line(error)
            cause = f"by tensor, its matrices or their quantisation groups do not divide ({detail})"
            has_pipeline = not self._obstacle_to_a_pipeline(module)
            advice = "--shard pipeline would work." if has_pipeline else "Try another number of Macs."
            raise self._refusal(cause, advice) from error
        self.description = f"1/{self._group.size()} of every layer"

    def _refusal(self, reason: str, advice: str) -> MlxserveError:
        return MlxserveError(
            f"{self._checkpoint.name} cannot be split over {self._group.size()} Macs: {reason}. {advice}"
        )


def split_layers(layer_bytes: list[int], rooms: list[int]) -> list[int]:
    """How many layers each rank gets, in proportion to its room. Rank 0 has the last ones, as in mlx-lm."""
    rooms = [max(1, room) for room in rooms]
    bytes_taken = [0, *itertools.accumulate(reversed(layer_bytes))]
    ends = [0]
    for rank, room_so_far in enumerate(itertools.accumulate(rooms[:-1])):
        target = bytes_taken[-1] * room_so_far / sum(rooms)
        ranks_left = len(rooms) - rank - 1
        possible_ends = range(ends[-1] + 1, len(layer_bytes) - ranks_left + 1)  # every rank gets a layer
        _, nearest = min((abs(bytes_taken[end] - target), end) for end in possible_ends)
        ends.append(nearest)
    return [end - start for start, end in itertools.pairwise([*ends, len(layer_bytes)])]


def _pipeline_of(module: Any) -> Any:
    return next((part for part in module.modules() if isinstance(part, PipelineMixin)), None)
