"""One rank's share of the model, and what it does for each order. Rank 0 runs this too."""

import logging
import zlib
from dataclasses import replace
from typing import Any

import numpy as np

from mlxserve.cache.adapters import KeyValueAdapter
from mlxserve.cache.measure import MeasureByTokens
from mlxserve.config.cluster import Topology
from mlxserve.config.settings import Settings
from mlxserve.engine.generate.request import LanguageModel
from mlxserve.errors import EngineFailure
from mlxserve.runner import memory
from mlxserve.runner.cluster.agreement import ShareFacts
from mlxserve.runner.cluster.joining import connect_mlx
from mlxserve.runner.cluster.messages import (
    Adopt,
    Advance,
    Clear,
    Connect,
    Load,
    Open,
    PlainOrder,
    Reclaim,
    Rest,
    Shrink,
)
from mlxserve.runner.cluster.sharding import Shard
from mlxserve.runner.device import MlxDevice
from mlxserve.runner.runner import ModelRunner

log = logging.getLogger(__name__)


class Rank:
    def __init__(self, topology: Topology, device: MlxDevice, spec: LanguageModel) -> None:
        self._topology, self._device, self._spec = topology, device, spec
        self._group: Any = None
        self._runner: ModelRunner | None = None
        self._default_cache_size = 0
        device.cache.is_sliced = False

    @property
    def runner(self) -> ModelRunner:
        assert self._runner
        return self._runner

    @property
    def checksum(self) -> int:
        """A checksum of its sequences and its prompt cache."""
        return zlib.crc32(repr((self.runner.lengths, self._device.cache.size)).encode())

    def open(self, order: Open) -> ShareFacts:
        self._check_files()
        self._group = self._group or connect_mlx(self._topology)
        settings = Settings(**dict(self._spec.settings) | order.settings)
        spec = replace(self._spec, spec=replace(self._spec.spec, settings=settings))
        share = Shard(spec.checkpoint, self._group, order.methods, order.capacities)
        runner = self._runner = self._device.open(spec, share)
        example, capacity = runner.model.example_state, self._device.capacity
        log.info("Rank %d of %d holds %s.", self._topology.rank, self._topology.size, share.description)
        windows = (each.window for each in example.adapters if isinstance(each, KeyValueAdapter))
        return ShareFacts(
            description=share.description,
            sizes=runner.sizes,
            capacity=capacity,
            default_cache_size=memory.default_cache_size(capacity, runner.sizes.weight_bytes),
            needs_snapshots=example.needs_snapshots,
            windows=tuple(dict.fromkeys(windows)),
            num_arrays=len(example.arrays()),
        )

    def handle(self, order: PlainOrder) -> None:
        device = self._device
        match order:
            case Adopt(facts):
                self._adopt(facts)
            case Load():  # each rank then reads its weights at its own pace
                device.make_room_for(self._spec, self.runner.sizes.weight_bytes)
                device.cache.default_limit = self._default_cache_size
            case Connect(abilities):
                self._check_files()
                self.runner.abilities = abilities
                self.runner.model.share.connect(self.runner.model.module)
            case Clear():
                device.cache.clear()
            case Shrink(room):
                device.cache.shrink(room)
            case Advance(room, awaited):
                key = self._spec.key
                device.cache.advance(room, lambda: [(key, np.array(keys, np.int32)) for keys in awaited])
            case Rest() if self._topology.rank:
                memory.release()  # a follower stays awake, since no request could wake it
            case Rest():
                device.rest()
            case Reclaim():
                self._runner = None
                device.reclaim(self._spec, 0)

    def _check_files(self) -> None:
        """The ranks compare checkpoints only when they join, so changed files call for a restart."""
        if self._spec.files.first_changed():
            raise EngineFailure(f"The files of {self._spec.name} have changed since it joined.")

    def _adopt(self, facts: ShareFacts) -> None:
        measure = MeasureByTokens(facts.sizes.context, facts.sizes.snapshot, facts.num_arrays)
        self.runner.transfers.adopt(facts.sizes, measure, needs_snapshots=facts.needs_snapshots)
        self.runner.set_other_windows(facts.windows)
        self._default_cache_size = facts.default_cache_size
