"""The arrays of one sequence."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import mlx.core as mx

from mlxserve.cache.entry import Snapshot
from mlxserve.cache.state import Mark, ModelState
from mlxserve.engine.generate.request import GenerationRequest
from mlxserve.runner.drafters.state import DrafterState
from mlxserve.runner.sampling import Sampler


@dataclass(frozen=True)
class BeforeTrial:
    length: int
    layers: Mark | None
    """None if the model has only full attention, which can be cut back where it is."""


@dataclass(eq=False)
class SequenceState:
    request: GenerationRequest
    sampler: Sampler
    context: ModelState
    tokens: list[int]
    """The tokens in `context`. A token that is still being computed is added once it has been read."""
    drafter: DrafterState | None = None
    """The drafter's state, whose layers are also part of `context`."""
    resumed_at: int = 0
    snapshots: dict[int, Snapshot] = field(default_factory=dict)
    logits: mx.array | None = None
    """The last pass's logits: a row for the last known token, and one for each token of `draft`."""
    draft: mx.array | None = None
    before_trial: BeforeTrial | None = None
    tower_work: Iterator[None] | None = None
    """The vision tower's unfinished work on a picture."""
    features: mx.array | None = None
    """The features of the picture that is being prefilled. They are set when `tower_work` is done."""

    @property
    def num_drafted(self) -> int:
        return 0 if self.draft is None else len(self.draft)
