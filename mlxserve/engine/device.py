"""What the engine needs of the side that holds the arrays. `mlxserve.runner` provides it."""

from collections.abc import Callable, Generator, Iterable
from typing import Protocol

import numpy as np

from mlxserve.engine.encode import EncoderModel, TokenizedText
from mlxserve.engine.generate.request import GenerationRequest, LanguageModel
from mlxserve.engine.generate.step import Abilities, CacheHit, Step, StepResult
from mlxserve.engine.sizes import ModelSizes
from mlxserve.models.spec import OpenModel


class PendingStep(Protocol):
    def result(self) -> StepResult:
        """Wait for the step's draws. Its forward pass may go on running."""


class Runner(Protocol):
    """One model. Slow work comes in slices, so that other models can step in between."""

    sizes: ModelSizes

    def load_slice(self) -> Abilities | None:
        """Load a little more. Returns the model's abilities once it is ready, and None until then."""

    def execute(self, step: Step, is_called_off: Callable[[], bool]) -> PendingStep:
        """Begin a step. Its stores and restores are queued in the prompt cache, and finish later.

        A very slow pass asks `is_called_off` between its layers.
        """

    def take_restored(self) -> dict[str, CacheHit | Exception]:
        """The restores that the prompt cache has finished."""

    def cached_length(self, request: GenerationRequest) -> int:
        """How many tokens of the request's prompt the cache could restore now."""

    def is_worth_prewarming(self, request: GenerationRequest, room: int) -> bool:
        """Whether the request would add something that the prompt cache would keep in `room` bytes."""

    def drop_tower(self) -> None:
        """Free the vision tower. The next picture loads it again."""

    def recover(self, error: Exception) -> None:
        """Clean up after a step has failed. Raises if the device itself is gone."""


class EncoderRunner(Protocol):
    """One embedding or reranking model."""

    sizes: ModelSizes

    def encode(self, texts: list[TokenizedText]) -> Generator[None, None, np.ndarray]:
        """A vector or a score for each text. It yields after each layer. The first call reads the weights."""


class Cache(Protocol):
    """The prompt cache of all models. `cache/prompt_cache.py` explains these."""

    @property
    def size(self) -> int: ...

    @property
    def held_bytes(self) -> int: ...

    @property
    def is_busy(self) -> bool: ...

    def clear(self) -> None: ...

    def shrink(self, room: int) -> None: ...

    def advance(self, room: int, awaited: Callable[[], Iterable[tuple[str, np.ndarray]]]) -> bool: ...

    def save_slice(self, unloading: str | None = None) -> bool: ...


class Device(Protocol):
    @property
    def cache(self) -> Cache: ...

    @property
    def capacity(self) -> int: ...

    @property
    def active_bytes(self) -> int: ...

    def open(self, model: LanguageModel) -> Runner:
        """Open a model without reading its weights. Raises if they could never fit."""

    def make_room_for(self, model: LanguageModel, all_weight_bytes: int) -> None:
        """Adjust the memory limits before `model` loads, and when its vision tower comes or goes."""

    def reclaim(self, model: OpenModel, all_weight_bytes: int) -> None:
        """Give back memory after `model`'s runner was dropped. Raises if the device itself is gone."""

    def open_encoder(self, model: EncoderModel) -> EncoderRunner:
        """Open an encoder without reading its weights."""

    def wake(self) -> None:
        """Keep the machine from sleeping, because a request has arrived."""

    def rest(self) -> None:
        """Let the machine sleep and free MLX's spare buffers, because the engine is idle."""

    def close(self) -> None: ...
