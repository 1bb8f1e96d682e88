"""Which parts of the memory tier to evict, over all models. These functions change nothing."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from mlxserve.cache.model_cache import ModelCache
from mlxserve.cache.tree import Node, Part

Victim = tuple[ModelCache, Part]


@dataclass
class Excess:
    """By how much each of the cache's limits is exceeded."""

    size: int
    num_arrays: int
    by_model: dict[ModelCache, int] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return max(self.size, self.num_arrays, *self.by_model.values()) > 0

    def concerns(self, cache: ModelCache) -> bool:
        return max(self.size, self.num_arrays, self.by_model[cache]) > 0

    def without(self, cache: ModelCache, part: Part) -> "Excess":
        by_model = self.by_model | {cache: self.by_model[cache] - part.size}
        return Excess(self.size - part.size, self.num_arrays - part.num_arrays, by_model)


def choose_victims(
    excess: Excess, awaited: Iterable[tuple[ModelCache, np.ndarray]], below: float = math.inf
) -> list[Victim] | None:
    """The lowest-ranked parts that remove `excess`, in an order in which they can be dropped.

    `awaited` has the prompts that are about to run, the next one first. The parts that they will resume from
    are chosen last. With `below`, those parts are never chosen, nor any with that rank or a higher one.
    Returns None if the parts that may be chosen are not enough.
    """
    if not excess:
        return []
    urgency = _urgencies(list(awaited))
    ranked = sorted(
        (
            (urgency.get((part.node, part.is_snapshot), 0), part.order, cache, part)
            for cache in excess.by_model
            for part in cache.tree.parts()
        ),
        key=lambda row: row[:2],
    )
    victims = []
    for is_awaited, _, cache, part in ranked:
        if not excess or part.rank >= below or (is_awaited and below < math.inf):
            break
        if excess.concerns(cache):
            victims.append((cache, part))
            excess = excess.without(cache, part)
    return None if excess else victims


def _urgencies(awaited: list[tuple[ModelCache, np.ndarray]]) -> dict[tuple[Node, bool], int]:
    """A number for each awaited `(node, is_snapshot)`. The sooner a prompt needs it, the higher it is."""
    urgencies: dict[tuple[Node, bool], int] = {}
    for urgency, (cache, tokens) in enumerate(reversed(awaited), 1):
        path, shared = cache.tree.path(tokens)
        urgencies |= {(node, False): urgency for node in path}
        with_snapshots = [node for node in path if node.snapshot and node.span.end <= shared]
        urgencies |= {(node, True): urgency for node in with_snapshots[-1:]}
    return urgencies
