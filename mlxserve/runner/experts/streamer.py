"""Runs mlx-lm's own switch modules on just the experts that the router picked."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import mlx.core as mx
import numpy as np

from mlxserve.runner.experts.layout import ExpertLayer, Shape
from mlxserve.runner.experts.reader import Reader
from mlxserve.runner.experts.slots import HotExperts, Slots, bind, bytes_for, unbind
from mlxserve.runner.patches.layers import stream_experts

_GROUP_BYTES = 128 * 2**20
_EXPERTS_OF_A_TOKEN = 8  # in the models with the largest experts. They are read at once.
_MOST_TOKENS_THAT_USE_THE_CACHE = 16  # a prefill touches every expert, and would flush it

Compute = Callable[[mx.array, mx.array], mx.array]


class Interrupted(Exception):
    """A pass was called off between two layers."""


def _group_sizes(layers: Sequence[ExpertLayer]) -> dict[Shape, int]:
    return {
        layer.shape: min(max(_GROUP_BYTES // layer.expert_bytes, _EXPERTS_OF_A_TOKEN), -(-layer.experts // 4))
        for layer in layers
    }


def staging_bytes(layers: Sequence[ExpertLayer]) -> int:
    return 2 * max(bytes_for(shape, size) for shape, size in _group_sizes(layers).items())


class ExpertStreamer:
    def __init__(self, layers: Sequence[ExpertLayer], cache_size: int) -> None:
        self._layers = layers
        self._reader = Reader(stack.file for layer in layers for stack in layer.stacks)
        self._counts = Counter[str]()
        self._in_flight: list[mx.array] = []
        self._skipped: Callable[[ExpertLayer], bool] = lambda _layer: False
        self._is_called_off: Callable[[], bool] | None = None
        self._unneeded_by_state: ExpertLayer | None = None
        self._group_sizes = _group_sizes(layers)
        self._half_arena = staging_bytes(layers) // 2
        # Each shape gets the same share of its experts, and never room for more than it has.
        share = min(1.0, cache_size / sum(layer.expert_bytes * layer.experts for layer in layers))
        experts = Counter[Shape]()
        for layer in layers:
            experts[layer.shape] += layer.experts
        self._hot_counts = {shape: int(count * share) for shape, count in experts.items()}
        self._memory: dict[ExpertLayer, tuple[list[Slots], HotExperts | None]] = {}
        for layer in layers:
            unbind(layer)  # the lazy weights are dropped, so they are never read
            stream_experts(
                layer.module, [stack.projection for stack in layer.stacks], partial(self._run, layer)
            )

    @property
    def num_layers(self) -> int:
        return len(self._layers)

    @property
    def size(self) -> int:
        hot_bytes = sum(bytes_for(shape, count) for shape, count in self._hot_counts.items())
        return 2 * self._half_arena + hot_bytes

    def allocate(self) -> None:
        arenas = [mx.zeros((self._half_arena,), mx.uint8) for _ in range(2)]
        staging = {
            shape: [Slots(shape, size, arena) for arena in arenas]
            for shape, size in self._group_sizes.items()
        }
        hot = {shape: HotExperts(shape, count) for shape, count in self._hot_counts.items() if count}
        self._memory = {layer: (staging[layer.shape], hot.get(layer.shape)) for layer in self._layers}

    def trace(self, forward: Callable[[], object], state_arrays: Callable[[], list[mx.array]]) -> None:
        """Learn, from a pass that reads nothing, whether any cached layer follows the last experts."""
        calls: list[tuple[ExpertLayer, int]] = []

        def note(layer: ExpertLayer) -> bool:
            calls.append((layer, len(state_arrays())))
            return True

        with self._skipping(note):
            forward()
        last, arrays_before = calls[-1]
        self._unneeded_by_state = last if arrays_before == len(state_arrays()) else None

    def state_only(self) -> AbstractContextManager[None]:
        """Wrap a pass whose logits are unused. A resident model skips the same work by being lazy."""
        return self._skipping(lambda layer: layer is self._unneeded_by_state)

    def without_reads(self) -> AbstractContextManager[None]:
        return self._skipping(lambda _layer: True)

    @contextmanager
    def interruptible(self, is_called_off: Callable[[], bool]) -> Iterator[None]:
        self._is_called_off = is_called_off
        try:
            yield
        finally:
            self._is_called_off = None

    @contextmanager
    def _skipping(self, skipped: Callable[[ExpertLayer], bool]) -> Iterator[None]:
        before = self._skipped
        self._skipped = lambda layer: skipped(layer) or before(layer)
        try:
            yield
        finally:
            self._skipped = before

    def take_counts(self) -> Counter[str]:
        """The counts of hits, misses and bytes read since the last call."""
        counts, self._counts = self._counts, Counter[str]()
        return counts

    def _run(self, layer: ExpertLayer, compute: Compute, x: mx.array, indices: mx.array) -> mx.array:
        if self._skipped(layer):
            return mx.zeros((*indices.shape, x.shape[-1]), x.dtype)
        if self._is_called_off and self._is_called_off():
            self._counts.clear()
            raise Interrupted
        # This waits for the router's choice, and for the previous layer, whose slots are then free.
        in_flight, self._in_flight = self._in_flight, []
        mx.eval(indices, in_flight)
        chosen = np.array(indices)
        experts = sorted(set(chosen.ravel().tolist()))
        tokens = chosen.size // chosen.shape[-1]
        staging, hot = self._memory[layer]
        if hot and len(experts) <= hot.slots.count and tokens <= _MOST_TOKENS_THAT_USE_THE_CACHE:
            output = compute(x, _renumbered(chosen, experts, self._load_hot(layer, hot, experts)))
        elif len(experts) <= staging[0].count:
            output = compute(x, _renumbered(chosen, experts, self._load(layer, staging[0], experts)))
        else:
            output = self._run_in_groups(layer, compute, x, chosen, experts)
        if layer.needs_cast:
            unbind(layer)  # or every layer would keep its cast copy
        self._in_flight = [output]
        return output

    def _run_in_groups(
        self, layer: ExpertLayer, compute: Compute, x: mx.array, chosen: np.ndarray, experts: list[int]
    ) -> mx.array:
        """Split by expert, not by token, so each is read once. One group is read while the last computes."""
        staging, _ = self._memory[layer]
        flat, rows = chosen.ravel(), x.reshape(-1, x.shape[-1])
        order = np.argsort(flat, kind="stable")
        outputs: list[mx.array] = []
        self._in_flight = outputs
        size = staging[0].count
        first_size = max(1, min(size, len(experts) // 4))  # a small first group starts the computing sooner
        starts = [0, *range(first_size, len(experts), size), len(experts)]
        for number, (start, end) in enumerate(itertools.pairwise(starts)):
            group = experts[start:end]
            if number >= 2:  # this group overwrites the slots of the one before last
                mx.eval(outputs[-2])
            slots = self._load(layer, staging[number % 2], group)
            first, last = np.searchsorted(flat, [group[0], group[-1] + 1], sorter=order)
            pairs = order[first:last]
            inputs = rows[mx.array(pairs // chosen.shape[-1])]
            outputs.append(compute(inputs, _renumbered(flat[pairs, None], group, slots)))
            if end < len(experts):
                mx.async_eval(outputs[-1])
        return mx.concatenate(outputs)[mx.array(np.argsort(order))].reshape(*chosen.shape, -1)

    def _load(self, layer: ExpertLayer, slots: Slots, experts: list[int]) -> Sequence[int]:
        self._read(layer, slots, [(expert, slot) for slot, expert in enumerate(experts)])
        return bind(layer, slots, range(len(experts)))

    def _load_hot(self, layer: ExpertLayer, hot: HotExperts, experts: list[int]) -> Sequence[int]:
        places, missing = hot.place(layer, experts)
        self._counts["hits"] += len(experts) - len(missing)
        try:
            self._read(layer, hot.slots, missing)
        except Exception:
            hot.forget(layer, missing)
            raise
        return bind(layer, hot.slots, places)

    def _read(self, layer: ExpertLayer, slots: Slots, placements: list[tuple[int, int]]) -> None:
        size = len(placements) * layer.expert_bytes
        self._counts["misses"] += len(placements)
        self._counts["bytes_read"] += size
        if placements:
            self._reader.read(slots.reads(layer, placements), size)


def _renumbered(chosen: np.ndarray, experts: list[int], slots: Sequence[int]) -> mx.array:
    slot_of = np.empty(experts[-1] + 1, np.uint32)
    slot_of[experts] = slots
    return mx.array(slot_of[chosen])
