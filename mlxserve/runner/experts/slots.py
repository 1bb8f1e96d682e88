"""Memory for a few experts, allocated once and overwritten in place."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

import mlx.core as mx

from mlxserve.cache.arrays import memory_of
from mlxserve.runner.experts.layout import ExpertLayer, Shape
from mlxserve.runner.experts.reader import Read

_ALIGNMENT = 256
_LONGEST_RUN_BYTES = 8 * 2**20  # a longer read would leave the other threads idle
_CANDIDATES = 8


def bytes_for(shape: Shape, count: int) -> int:
    return sum(_aligned(count * math.prod(dimensions) * dtype.size) for dimensions, dtype in shape)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Slots:
    """Arrays that a switch layer can use as its weights, with room for `count` experts."""

    def __init__(self, shape: Shape, count: int, arena: mx.array | None = None) -> None:
        """Slots that are never in use together can lie in one `arena` of bytes."""
        self.count = count
        self.arrays, start = [], 0
        for dimensions, dtype in shape:
            size = count * math.prod(dimensions) * dtype.size
            if arena is None:
                self.arrays.append(mx.zeros((count, *dimensions), dtype))
            else:
                self.arrays.append(arena[start : start + size].view(dtype).reshape(count, *dimensions))
            start += _aligned(size)
        mx.eval(self.arrays)
        self._memory = [(memory_of(array), array.nbytes // count) for array in self.arrays]

    def reads(self, layer: ExpertLayer, placements: Sequence[tuple[int, int]]) -> list[Read]:
        """The reads that put each (expert, slot) in place. Neighbours in both file and memory share one."""
        runs: list[tuple[int, int, int]] = []
        longest = _LONGEST_RUN_BYTES // layer.expert_bytes
        for expert, slot in placements:
            if runs:
                first_expert, first_slot, length = runs[-1]
                if expert == first_expert + length and slot == first_slot + length and length < longest:
                    runs[-1] = first_expert, first_slot, length + 1
                    continue
            runs.append((expert, slot, 1))
        return [
            (stack, expert, memory[slot * size : (slot + length) * size])
            for expert, slot, length in runs
            for stack, (memory, size) in zip(layer.stacks, self._memory, strict=True)
        ]


class HotExperts:
    """A cache of the most used experts of all layers of one shape. A hit costs nothing, not even a copy."""

    def __init__(self, shape: Shape, count: int) -> None:
        self.slots = Slots(shape, count)
        self._by_age: dict[tuple[ExpertLayer, int], int] = {}
        self._uses = Counter[tuple[ExpertLayer, int]]()
        self._free = list(reversed(range(count)))

    def place(self, layer: ExpertLayer, experts: Sequence[int]) -> tuple[list[int], list[tuple[int, int]]]:
        """Each expert's slot, and the (expert, slot) pairs that must be read first."""
        wanted = {(layer, expert) for expert in experts}
        self._uses.update(wanted)
        missing = []
        for expert in experts:
            if (layer, expert) not in self._by_age:
                slot = self._free.pop() if self._free else self._evict(wanted)
                self._by_age[layer, expert] = slot
                missing.append((expert, slot))
        return [self._by_age[layer, expert] for expert in experts], missing

    def _evict(self, wanted: set[tuple[ExpertLayer, int]]) -> int:
        """Free the slot of the least used among the few oldest experts.

        Evicting simply the oldest would do badly: layers run in a cycle, so it is often needed next.
        """
        candidates = list(itertools.islice((key for key in self._by_age if key not in wanted), _CANDIDATES))
        victim = min(reversed(candidates), key=self._uses.__getitem__)
        for key in candidates:
            self._by_age[key] = self._by_age.pop(key)
            self._uses[key] -= self._uses[key] // 8  # counts decay, so that old uses matter less
        return self._by_age.pop(victim)

    def forget(self, layer: ExpertLayer, placements: Sequence[tuple[int, int]]) -> None:
        self._free += [self._by_age.pop((layer, expert)) for expert, _ in placements]


def bind(layer: ExpertLayer, slots: Slots, places: Sequence[int]) -> Sequence[int]:
    """Give the module its weights, and say where in them each expert is."""
    arrays = slots.arrays
    if layer.needs_cast:  # cast only the experts in use, not all the slots
        used = slice(len(places)) if isinstance(places, range) else mx.array(list(places))
        arrays = [array[used].astype(stack.dtype) for stack, array in zip(layer.stacks, arrays, strict=True)]
        places = range(len(places))
    for stack, array in zip(layer.stacks, arrays, strict=True):
        stack.projection[stack.parameter] = array
    return places


def unbind(layer: ExpertLayer) -> None:
    for stack in layer.stacks:
        stack.projection[stack.parameter] = mx.zeros((0, *stack.shape), stack.dtype)
