"""Which request gets memory next, and where that memory comes from. These functions change nothing.

It is taken first from the prompt cache and the encoders, then from idle vision towers and models, and last
from younger requests.
"""

from typing import Literal, NamedTuple

from mlxserve.engine.budget import PooledModel, Residency, unreserved_bytes
from mlxserve.engine.generate.sequence import Sequence, Status

MAX_SHARE_FOR_SEVERAL_MODELS = 0.7


class Claim(NamedTuple):
    """A request that has or wants memory, with its model."""

    model: PooledModel
    sequence: Sequence


class Action(NamedTuple):
    kind: Literal["admit", "extend", "park", "load", "unload", "drop_tower", "evict"]
    model: PooledModel
    sequence: Sequence
    """For "park", the sequence to park. For every other kind, the sequence that needs the memory."""


def next_action(models: list[PooledModel], capacity: int, cached: int = 0) -> Action | None:
    """`models` has the least recently used first. `cached` is the number of bytes that could be evicted.

    Replies that need room to grow come first, and then the heads of the models' queues, each in order of
    arrival. A request that waits for its own model holds up no other. One that waits for memory holds up all
    later ones, or it might wait for ever.
    """
    if not (claim := next_claim(models)):
        return None
    model, sequence = claim
    left = unreserved_bytes(models, capacity, sequence)
    if left < 0 and (owner := next((each for each in models if _has_idle_tower(each, sequence)), None)):
        return Action("drop_tower", owner, sequence)
    others = [other for other in _running(models) if other.sequence is not sequence]
    is_alone = not others and not any(owner.weight_bytes for owner in models if owner is not model)
    if is_alone or (left >= 0 and _may_be_resident(model, models, capacity)):
        return Action("evict", model, sequence) if cached > max(0, left) else _grant(claim)
    if idle := next((other for other in models if other is not model and other.is_idle), None):
        return Action("unload", idle, sequence)
    return _preempt(claim, others)


def _running(models: list[PooledModel]) -> list[Claim]:
    return [Claim(model, sequence) for model in models for sequence in model.scheduler.running.values()]


def _grant(claim: Claim) -> Action:
    model, sequence = claim
    if model.residency is Residency.ON_DISK:
        return Action("load", model, sequence)
    return Action("admit" if sequence.status is Status.WAITING else "extend", model, sequence)


def _preempt(claim: Claim, others: list[Claim]) -> Action | None:
    """A growing reply parks the youngest request, unless another is about to give its memory back."""
    if claim.sequence.status is Status.WAITING or any(other.sequence.is_leaving for other in others):
        return None
    owner, youngest = max([claim, *others], key=lambda each: each.sequence.arrival)
    return None if youngest is claim.sequence else Action("park", owner, youngest)


def next_claim(models: list[PooledModel]) -> Claim | None:
    """The oldest reply that needs room to grow, or else the oldest request that its model could start."""
    growing = [claim for claim in _running(models) if claim.sequence.needs_room]
    claims = growing or [
        Claim(model, head)
        for model in models
        if model.residency is not Residency.LOADING
        and model.scheduler.has_place
        and (head := model.scheduler.next_in_line)
    ]
    return min(claims, key=lambda claim: claim.sequence.arrival, default=None)


def _has_idle_tower(model: PooledModel, wanting: Sequence) -> bool:
    users = [*model.scheduler.running.values(), *([wanting] if model.scheduler.find(wanting.id) else [])]
    return model.has_tower and not any(sequence.needs_tower for sequence in users)


def _may_be_resident(model: PooledModel, models: list[PooledModel], capacity: int) -> bool:
    others = sum(other.weight_bytes for other in models)
    if model.residency is Residency.LOADED or not others:
        return True
    return others + model.sizes.weight_bytes <= capacity * MAX_SHARE_FOR_SEVERAL_MODELS
