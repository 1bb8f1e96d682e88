"""Who gets memory next: evict, then queue, and refuse what could never fit. These functions only read."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, NamedTuple

from mlxserve.cache.grouping import MAX_SHARED_LENGTH
from mlxserve.engine.device import ModelSizes
from mlxserve.engine.scheduler import Scheduler
from mlxserve.engine.sequence import Sequence
from mlxserve.errors import RequestError
from mlxserve.system.host import format_bytes

REPLY_ESTIMATE = 1024
MAX_SHARE_FOR_SEVERAL_MODELS = 0.7


class Residency(Enum):
    ON_DISK = auto()
    LOADING = auto()
    LOADED = auto()


@dataclass(eq=False)
class PooledModel:
    name: str
    sizes: ModelSizes
    scheduler: Scheduler
    residency: Residency = Residency.ON_DISK

    @property
    def weight_bytes(self) -> int:
        return 0 if self.residency is Residency.ON_DISK else self.sizes.weight_bytes

    @property
    def is_idle(self) -> bool:
        return self.residency is Residency.LOADED and not self.scheduler.running


class Action(NamedTuple):
    kind: Literal["admit", "load", "unload"]
    model: PooledModel


def next_action(models: list[PooledModel], capacity: int) -> Action | None:
    """`models` has the least recently used first. Each has a queue, and their heads go in order of arrival.

    A request that waits for its own model holds up no other. One that waits for memory holds up all later
    ones, or it might wait for ever.
    """
    heads = [(sequence, model) for model in models if (sequence := model.scheduler.next_in_line)]
    for sequence, model in sorted(heads, key=lambda head: head[0].arrival):
        if model.residency is Residency.LOADING or not model.scheduler.has_place:
            continue
        spare = spare_bytes(models, capacity) - _added_bytes(model, sequence)
        if model.residency is Residency.LOADED:
            if spare >= 0:
                return Action("admit", model)
        elif spare >= model.sizes.weight_bytes and _may_join_others(model, models, capacity):
            return Action("load", model)
        idle = next((other for other in models if other is not model and other.is_idle), None)
        return Action("unload", idle) if idle else None
    return None


def spare_bytes(models: list[PooledModel], capacity: int) -> int:
    """What weights and running requests leave, which the prompt caches may use."""
    return capacity - sum(
        model.weight_bytes + _bytes_for(model, list(model.scheduler.running.values())) for model in models
    )


def check_fit(model: PooledModel, sequence: Sequence, capacity: int) -> None:
    needed, left = _bytes_for(model, [sequence]), capacity - model.sizes.weight_bytes
    if needed > left:
        raise RequestError(  # worded so that agents compact their history
            f"prompt is too long for this machine's memory: {len(sequence.tokens)} tokens need about "
            f"{format_bytes(needed)}, and the weights leave {format_bytes(max(0, left))}.",
            code="insufficient_memory",
        )


def _may_join_others(model: PooledModel, models: list[PooledModel], capacity: int) -> bool:
    others = sum(other.weight_bytes for other in models)
    return not others or others + model.sizes.weight_bytes <= capacity * MAX_SHARE_FOR_SEVERAL_MODELS


def _added_bytes(model: PooledModel, newcomer: Sequence) -> int:
    running = list(model.scheduler.running.values())
    return _bytes_for(model, [*running, newcomer]) - _bytes_for(model, running)


def _bytes_for(model: PooledModel, sequences: list[Sequence]) -> int:
    """An estimate for their contexts with some of their replies, and for one chunk of prefill."""
    if not sequences:
        return 0
    abilities, context = model.scheduler.abilities, model.sizes.context
    lengths = [len(s.tokens) + min(s.output.tokens_left, REPLY_ESTIMATE) for s in sequences]
    if len(sequences) > 1 and abilities.batches:
        # When a batch changes, its shared buffers are copied, and for a moment both copies exist.
        if abilities.grouped:
            lengths += [length for length in lengths if length <= MAX_SHARED_LENGTH]
        else:
            lengths = [max(lengths)] * 2 * len(lengths)
    chunk = min(model.scheduler.settings.prefill_size, max(sequence.num_pending for sequence in sequences))
    return sum(map(context.of, lengths)) + chunk * model.sizes.working_bytes_per_token
