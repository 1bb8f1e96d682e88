"""The arrays of one sequence."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import mlx.core as mx

from mlxserve.cache.entry import Snapshot
from mlxserve.cache.state import ModelState
from mlxserve.engine.request import GenerationRequest
from mlxserve.runner.drafters.state import DrafterState
from mlxserve.runner.sampling import Sampler


@dataclass(eq=False)
class SequenceState:
    request: GenerationRequest
    sampler: Sampler
    context: ModelState
    tokens: list[int]
    """Those in `context`. A lazy one is added once it has been read."""
    drafter: DrafterState | None = None
    """`context` carries its layers."""
    resumed_at: int = 0
    snapshots: dict[int, Snapshot] = field(default_factory=dict)
    logits: mx.array | None = None
    """From its last pass: a row for its last known token, and one for each token of `draft`."""
    draft: mx.array | None = None
    encoding: Iterator[None] | None = None
    features: mx.array | None = None
    """Of the picture that it is being fed, once `encoding` is done."""

    @property
    def num_drafted(self) -> int:
        return 0 if self.draft is None else len(self.draft)
