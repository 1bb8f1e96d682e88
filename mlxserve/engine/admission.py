"""Who gets memory next. It comes from the prompt cache and the encoders, then from idle vision towers and
models, then from younger requests.

These functions only read.
"""

from typing import Literal, NamedTuple

from mlxserve.engine.budget import PooledModel, Residency, unreserved_bytes
from mlxserve.engine.sequence import Sequence, Status

MAX_SHARE_FOR_SEVERAL_MODELS = 0.7


class Action(NamedTuple):
    kind: Literal["admit", "extend", "park", "load", "unload", "drop_tower", "evict"]
    model: PooledModel
    sequence: Sequence
    """The one to park, and otherwise the one for whose sake this is done."""


def next_action(models: list[PooledModel], capacity: int, cached: int = 0) -> Action | None:
    """`models` has the least recently used first. `cached` is all that could be evicted.

    Replies that need room to grow come first, and then the heads of the models' queues, each in order of
    arrival. A request that waits for its own model holds up no other. One that waits for memory holds up all
    later ones, or it might wait for ever.
    """
    if not (claim := next_claim(models)):
        return None
    model, sequence = claim
    left = unreserved_bytes(models, capacity, sequence)
    others = [(owner, other) for owner in models for other in owner.scheduler.running.values()]
    others = [(owner, other) for owner, other in others if other is not sequence]
    if left < 0 and (owner := next((each for each in models if _has_idle_tower(each, sequence)), None)):
        return Action("drop_tower", owner, sequence)
    is_alone = not others and not any(owner.weight_bytes for owner in models if owner is not model)
    if is_alone or (left >= 0 and _may_be_resident(model, models, capacity)):
        if cached > max(0, left):
            return Action("evict", model, sequence)
        if model.residency is Residency.ON_DISK:
            return Action("load", model, sequence)
        return Action("admit" if sequence.status is Status.WAITING else "extend", model, sequence)
    if idle := next((other for other in models if other is not model and other.is_idle), None):
        return Action("unload", idle, sequence)
    if sequence.status is Status.WAITING or any(other.is_leaving for _, other in others):
        return None
    owner, youngest = max([claim, *others], key=lambda pair: pair[1].arrival)
    return None if youngest is sequence else Action("park", owner, youngest)


def next_claim(models: list[PooledModel]) -> tuple[PooledModel, Sequence] | None:
    growing = [(model, s) for model in models for s in model.scheduler.running.values() if s.needs_room]
    claims = growing or [
        (model, head)
        for model in models
        if model.residency is not Residency.LOADING
        and model.scheduler.has_place
        and (head := model.scheduler.next_in_line)
    ]
    return min(claims, key=lambda claim: claim[1].arrival, default=None)


def _has_idle_tower(model: PooledModel, wanting: Sequence) -> bool:
    users = [*model.scheduler.running.values(), *([wanting] if model.scheduler.find(wanting.id) else [])]
    return model.has_tower and not any(sequence.needs_tower for sequence in users)


def _may_be_resident(model: PooledModel, models: list[PooledModel], capacity: int) -> bool:
    others = sum(other.weight_bytes for other in models)
    if model.residency is Residency.LOADED or not others:
        return True
    return others + model.sizes.weight_bytes <= capacity * MAX_SHARE_FOR_SEVERAL_MODELS
