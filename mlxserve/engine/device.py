"""What the engine needs of the side that holds the arrays. `mlxserve.runner` provides it."""

from dataclasses import dataclass
from typing import Protocol

from mlxserve.cache.footprint import Footprint
from mlxserve.engine.request import ModelSpec
from mlxserve.engine.step import Abilities, Step, StepResult


@dataclass(frozen=True)
class ModelSizes:
    """Known before any weight is read. They include the draft model's."""

    weight_bytes: int
    context: Footprint
    working_bytes_per_token: int
    """Roughly what one layer's activations take during a pass."""


class PendingStep(Protocol):
    def result(self) -> StepResult:
        """Wait for the step's draws. Its forward pass may go on running."""


class Runner(Protocol):
    """One model. Slow work comes in slices, so that other models can step in between."""

    sizes: ModelSizes

    @property
    def cache_bytes(self) -> int: ...

    def load_slice(self) -> Abilities | None:
        """None until the model is ready."""

    def execute(self, step: Step) -> PendingStep: ...

    def shrink_cache(self, limit: int) -> None: ...

    def save_slice(self) -> bool:
        """Write a file of the disk cache. False once there is nothing left to write."""

    def recover(self, error: Exception) -> None:
        """After a step has failed. Raises if the device itself is gone."""


class Device(Protocol):
    @property
    def capacity(self) -> int: ...

    @property
    def active_bytes(self) -> int: ...

    def open(self, model: ModelSpec) -> Runner:
        """Reads no weights. Raises if they could never fit."""

    def make_room_for(self, model: ModelSpec, all_weight_bytes: int) -> None:
        """Before `model` loads."""

    def reclaim(self, model: ModelSpec, all_weight_bytes: int) -> None:
        """After `model`'s runner was dropped."""

    def wake(self) -> None: ...

    def rest(self) -> None: ...

    def close(self) -> None: ...
