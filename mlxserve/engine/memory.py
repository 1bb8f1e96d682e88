"""The one ledger: who gets memory next, and who gives it up. It changes nothing.

Weights and the reservations of running requests come first. Encoders may use what those leave, the prompt
cache what the encoders leave, and the next forward pass what is free after that.

Memory is taken back from the prompt cache, then from encoders, then from idle vision towers and models, and
last from younger requests.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from mlxserve.engine.generate.sequence import Sequence, Status
from mlxserve.engine.reservations import prefill_bytes, reserved_bytes, room_beside
from mlxserve.engine.residents import EncoderResident, LanguageResident, Residency, Resident

MAX_SHARE_FOR_SEVERAL_MODELS = 0.7


class Claim(NamedTuple):
    """A request that has or wants memory, with its model."""

    model: LanguageResident
    arrival: int
    sequence: Sequence | None = None
    """None for a request that only wants the model loaded."""

    @property
    def is_autocomplete(self) -> bool:
        return bool(self.sequence and self.sequence.request.is_autocomplete)


class Action(NamedTuple):
    kind: Literal["admit", "extend", "park", "load", "unload", "evict"]
    claim: Claim
    """For "park", the request to park. For every other kind, the one that needs the memory."""
    victim: Resident | None = None
    """What to unload."""


@dataclass(frozen=True)
class Ledger:
    models: list[LanguageResident]
    encoders: list[EncoderResident]
    """Both have the least recently used first."""
    capacity: int
    cached_bytes: int = 0

    @property
    def weight_bytes(self) -> int:
        return sum(model.held_bytes + model.tower.held_bytes for model in self.models)

    @property
    def encoder_bytes(self) -> int:
        return sum(encoder.held_bytes for encoder in self.encoders)

    def free_bytes(self) -> int:
        return self.unreserved_bytes() - self.encoder_bytes - self.cached_bytes

    def unreserved_bytes(self, claim: Claim | None = None) -> int:
        """The memory that weights and reservations leave, now or once `claim` has been granted."""
        weights, reserved = self.weight_bytes, 0
        for model in self.models:
            lengths = {sequence: sequence.reserved for sequence in model.scheduler.running.values()}
            if claim and claim.model is model:
                weights += model.sizes.weight_bytes - model.held_bytes
                if sequence := claim.sequence:
                    lengths[sequence] = sequence.wanted
                    weights += (
                        model.sizes.tower.weight_bytes - model.tower.held_bytes if sequence.needs_tower else 0
                    )
            reserved += reserved_bytes(model.sizes, model.scheduler, lengths)
        return room_beside(self.capacity, weights) - reserved

    def room_for_cache(self, claim: Claim | None = None) -> int:
        for_prefill = [] if claim else [prefill_bytes(model.sizes, model.scheduler) for model in self.models]
        return self.unreserved_bytes(claim) - self.encoder_bytes - max(for_prefill, default=0)

    def room_for_encoders(self) -> int:
        """They may not take what is being freed for a chat, or the two would evict each other for ever."""
        action = self.next_action()
        is_being_freed = action and action.kind != "park" and action.victim in (None, *self.encoders)
        return self.unreserved_bytes(action.claim if action and is_being_freed else None)

    def room_for_encoders_when_quiet(self) -> int:
        return room_beside(self.capacity, self.weight_bytes)

    def rivals_of(self, encoder: EncoderResident, spare: int) -> list[EncoderResident] | None:
        """The encoders to unload so that the other ones take at most `spare`. None if one is in a pass."""
        others = [other for other in self.encoders if other is not encoder and other.held_bytes]
        excess, rivals = sum(other.held_bytes for other in others) - spare, []
        for other in others:
            if excess > 0 and not other.is_in_a_pass:
                rivals.append(other)
                excess -= other.held_bytes
        return rivals if excess <= 0 else None

    def next_action(self) -> Action | None:
        """Replies that need room to grow come first, and then the heads of the models' queues, by arrival.

        A request that waits for its own model holds up no other. One that waits for memory holds up all later
        ones, or it might wait for ever. Only autocomplete goes past it, if it has room: that is soon over.
        """
        if not (claim := self._next_claim()):
            return None
        left = self.unreserved_bytes(claim)
        if left < 0 and (owner := next((each for each in self.models if _has_idle_tower(each, claim)), None)):
            return Action("unload", claim, owner.tower)
        others = [other for other in self._running() if other.sequence is not claim.sequence]
        is_alone = not others and not any(each.held_bytes for each in self.models if each is not claim.model)
        if is_alone or (left >= 0 and (claim.is_autocomplete or self._may_be_resident(claim.model))):
            return self._grant(claim, max(0, left))
        if idle := next((other for other in self.models if other is not claim.model and other.is_idle), None):
            return Action("unload", claim, idle)
        return _preempt(claim, others)

    def _next_claim(self) -> Claim | None:
        claims = [claim for claim in self._running() if claim.sequence and claim.sequence.needs_room]
        for model in () if claims else self.models:
            if model.residency is Residency.ON_DISK:
                claims += [Claim(model, arrival) for arrival in model.load_requests.values()]
            head = model.scheduler.next_in_line
            if head and model.scheduler.has_place and model.residency is not Residency.LOADING:
                claims.append(Claim(model, head.arrival, head))
        urgent = [claim for claim in claims if claim.is_autocomplete and self.unreserved_bytes(claim) >= 0]
        return min(urgent or claims, key=lambda claim: claim.arrival, default=None)

    def _running(self) -> list[Claim]:
        return [
            Claim(model, each.arrival, each)
            for model in self.models
            for each in model.scheduler.running.values()
        ]

    def _grant(self, claim: Claim, left: int) -> Action:
        if self.encoder_bytes > left:
            return Action("unload", claim, next(encoder for encoder in self.encoders if encoder.held_bytes))
        if self.encoder_bytes + self.cached_bytes > left:
            return Action("evict", claim)
        if not claim.sequence or claim.model.residency is Residency.ON_DISK:
            return Action("load", claim)
        return Action("admit" if claim.sequence.status is Status.WAITING else "extend", claim)

    def _may_be_resident(self, model: LanguageResident) -> bool:
        if model.residency is Residency.LOADED or not self.weight_bytes:
            return True
        return self.weight_bytes + model.sizes.weight_bytes <= self.capacity * MAX_SHARE_FOR_SEVERAL_MODELS


def _preempt(claim: Claim, others: list[Claim]) -> Action | None:
    """A growing reply parks the youngest request, unless another is about to give its memory back."""
    is_growing = claim.sequence and claim.sequence.status is not Status.WAITING
    if not is_growing or any(other.sequence and other.sequence.is_leaving for other in others):
        return None
    youngest = max([claim, *others], key=lambda each: each.arrival)
    return None if youngest is claim else Action("park", youngest)


def _has_idle_tower(model: LanguageResident, claim: Claim) -> bool:
    users = [*model.scheduler.running.values(), claim.sequence if claim.model is model else None]
    return bool(model.tower.held_bytes) and not any(sequence and sequence.needs_tower for sequence in users)
