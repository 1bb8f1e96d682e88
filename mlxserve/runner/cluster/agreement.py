"""The ranks' shares of a model, as the one model that the engine schedules for. These functions are pure.

The engine has one memory limit: that of the rank with the least room. Another rank's sizes are scaled by
how much more room it has, so that what fits that limit fits every rank.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from mlxserve.cache.footprint import Footprint, LayerFootprint
from mlxserve.engine.generate.step import Abilities
from mlxserve.engine.sizes import ModelSizes
from mlxserve.runner.batch.attention import Windows

_ROLLBACKS = ("none", "pass", "token")


@dataclass(frozen=True)
class ShareFacts:
    """What one rank's share of the model takes, and how much memory the rank has."""

    description: str
    sizes: ModelSizes
    capacity: int
    default_cache_size: int
    needs_snapshots: bool
    windows: Windows
    num_arrays: int
    """The number of arrays in one sequence's caches."""

    @property
    def room(self) -> int:
        return max(1, self.capacity - self.sizes.weight_bytes)


def combine(shares: list[ShareFacts]) -> ShareFacts:
    """The facts that the engine schedules by. They count only rank 0's weights."""
    room, first = min(share.room for share in shares), shares[0]
    snapshot = _snapshot_layers(shares)
    sizes = replace(
        first.sizes,
        context=Footprint((*_attention_layers(shares), *snapshot)),
        snapshot=Footprint(snapshot),
        activation_bytes=_largest_scaled(shares, lambda sizes: sizes.activation_bytes),
        logit_bytes=_largest_scaled(shares, lambda sizes: sizes.logit_bytes),
        score_bytes=_largest_scaled(shares, lambda sizes: sizes.score_bytes),
        expansion_bytes=_largest_scaled(shares, lambda sizes: sizes.expansion_bytes),
        fuses_attention=all(share.sizes.fuses_attention for share in shares),
    )
    return ShareFacts(
        description="",
        sizes=sizes,
        capacity=first.sizes.weight_bytes + room,
        default_cache_size=min(share.default_cache_size * room // share.room for share in shares),
        needs_snapshots=any(share.needs_snapshots for share in shares),
        windows=tuple(dict.fromkeys(window for share in shares for window in share.windows)),
        num_arrays=max(share.num_arrays for share in shares),
    )


def common_abilities(each: list[Abilities]) -> Abilities:
    return replace(
        each[0],
        batches=all(abilities.batches for abilities in each),
        ragged=all(abilities.ragged for abilities in each),
        grouped=all(abilities.grouped for abilities in each),
        rollback=min((abilities.rollback for abilities in each), key=_ROLLBACKS.index),
        runs_ahead=False,
    )


def _largest_scaled(shares: list[ShareFacts], size_of: Callable[[ModelSizes], int]) -> int:
    """The largest size on any rank, after scaling each to the room of the rank that has the least."""
    least_room = min(share.room for share in shares)
    return max(math.ceil(size_of(share.sizes) * least_room / share.room) for share in shares)


def _snapshot_layers(shares: list[ShareFacts]) -> tuple[LayerFootprint, ...]:
    """One layer stands for all recurrent states, and another for all sliding windows."""
    layers = [layer for share in shares for layer in share.sizes.snapshot.layers]
    limits = [layer.max_tokens for layer in layers if layer.bytes_per_token]
    fixed = _largest_scaled(shares, lambda sizes: sizes.snapshot.of(0))
    per_token = _largest_scaled(shares, lambda sizes: sizes.snapshot.of(1) - sizes.snapshot.of(0))
    longest = None if None in limits else max(filter(None, limits), default=None)
    return LayerFootprint(fixed_bytes=fixed), LayerFootprint(bytes_per_token=per_token, max_tokens=longest)


def _attention_layers(shares: list[ShareFacts]) -> tuple[LayerFootprint, ...]:
    """Full attention is not merged into one layer, since the ledger also asks for the largest layer."""
    counts = (len(share.sizes.context.layers) - len(share.sizes.snapshot.layers) for share in shares)
    num_layers = min((count for count in counts if count > 0), default=1)
    per_token = _largest_scaled(shares, lambda sizes: sizes.context.of(1) - sizes.snapshot.of(1))
    return (LayerFootprint(bytes_per_token=math.ceil(per_token / num_layers)),) * num_layers
