"""The one memory budget, for the weights and requests of all models. These functions only read.

Each running request has a reservation. What they leave goes to the prompt cache, and what that leaves to the
next pass.
"""

import bisect
from dataclasses import dataclass, replace
from enum import Enum, auto

from mlxserve.cache.footprint import BLOCK
from mlxserve.cache.grouping import MAX_LENGTH_GAP, MAX_SHARED_LENGTH
from mlxserve.cache.policy import SHORTEST_ON_DISK
from mlxserve.config.settings import Settings
from mlxserve.engine.prefill import CAUTIOUS_CHUNK, MIN_CHUNK
from mlxserve.engine.request import GenerationRequest
from mlxserve.engine.scheduler import Scheduler
from mlxserve.engine.sequence import RESERVED_AT_ONCE, Sequence
from mlxserve.engine.sizes import MIN_WIDTH, ModelSizes
from mlxserve.errors import RequestError
from mlxserve.system.host import format_bytes

SHORTEST_REPLY = 64
"""A prompt that leaves the memory for fewer tokens than this is refused."""
_MAX_SLACK = 512 * 2**20
_SLACK_SHARE = 16
_BLOCKS_IN_A_READ = 3  # the next file, this one, and its arrays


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
    is_released: bool = False
    """It is to be unloaded as soon as it has no requests."""
    has_tower: bool = False
    """Its vision tower has been given memory."""

    @property
    def weight_bytes(self) -> int:
        return 0 if self.residency is Residency.ON_DISK else self.weight_bytes_to_serve(pictures=False)

    def weight_bytes_to_serve(self, *, pictures: bool) -> int:
        return self.sizes.weight_bytes + (self.sizes.tower.weight_bytes if pictures or self.has_tower else 0)

    @property
    def is_idle(self) -> bool:
        return self.residency is Residency.LOADED and not self.scheduler.running


def slack_bytes(capacity: int, weight_bytes: int) -> int:
    """Given to nobody: it is for the freed buffers that MLX keeps."""
    return max(0, min(_MAX_SLACK, (capacity - weight_bytes) // _SLACK_SHARE))


def room_beside(capacity: int, weight_bytes: int) -> int:
    return capacity - weight_bytes - slack_bytes(capacity, weight_bytes)


def least_capacity(sizes: ModelSizes, settings: Settings) -> int:
    """With less than this a model could not answer "Hi"."""
    request = _request_bytes(sizes, settings, 2 * SHORTEST_REPLY, num_snapshots=0, grows=False)
    return sizes.weight_bytes + request * _SLACK_SHARE // (_SLACK_SHARE - 1) + 1


def unreserved_bytes(models: list[PooledModel], capacity: int, wanting: Sequence | None = None) -> int:
    """What weights and reservations leave. With `wanting`, what they would once it has all that it wants."""
    weights = sum(model.weight_bytes for model in models)
    reserved = 0
    for model in models:
        lengths = {sequence: sequence.reserved for sequence in model.scheduler.running.values()}
        if wanting and model.scheduler.find(wanting.id):
            lengths[wanting] = wanting.wanted
            weights += model.weight_bytes_to_serve(pictures=wanting.needs_tower) - model.weight_bytes
        reserved += _reserved_bytes(model, lengths)
    return room_beside(capacity, weights) - reserved


def prefill_bytes(models: list[PooledModel]) -> int:
    """What the prompt cache should leave free, since a prompt crawls in the narrowest chunks."""
    needs = [0]
    for model in models:
        scheduler, settings = model.scheduler, model.scheduler.settings
        chunk = settings.prefill_size if scheduler.abilities.streams_experts else CAUTIOUS_CHUNK
        # Without a disk, what is evicted is lost, which costs more than narrow chunks do.
        chunk = min(chunk if settings.disk_cache_size else MIN_CHUNK, settings.prefill_size)
        needs += [
            model.sizes.pass_bytes(min(chunk, sequence.num_pending), len(sequence.tokens))
            for sequence in scheduler.running.values()
            if sequence.needs_prefill
        ]
    return max(needs)


def fit_alone(model: PooledModel, request: GenerationRequest, capacity: int) -> GenerationRequest:
    """The request, with no more snapshots and no longer a reply than the model could give it alone.

    So the oldest request can always finish, and its thought is cut in time for an answer.
    """
    tower = model.sizes.tower.weight_bytes if request.pictures else 0
    room, prompt = room_beside(capacity, model.sizes.weight_bytes + tower), len(request.prompt)
    for_pictures = _picture_bytes(model.sizes, request)
    settings = model.scheduler.settings
    forced = request.thinking.overhead.thinking - request.thinking.optional_tokens
    shortest = min(request.max_tokens, SHORTEST_REPLY + forced)

    def needed(reply: int) -> int:
        snapshots, grows = request.max_snapshots, reply > RESERVED_AT_ONCE
        return for_pictures + _request_bytes(model.sizes, settings, prompt + reply, snapshots, grows=grows)

    while request.snapshot_points and needed(min(request.max_tokens, RESERVED_AT_ONCE)) > room:
        request = replace(request, snapshot_points=request.snapshot_points[1:])
    if needed(shortest) > room:
        raise RequestError(  # worded so that agents compact their history
            f"prompt is too long for this machine's memory: {prompt} tokens need about "
            f"{format_bytes(needed(shortest))}, and the weights leave {format_bytes(max(0, room))}"
            + (" of --memory-limit." if settings.memory_limit == capacity else ".")
            + (_picture_advice(tower + for_pictures) if request.pictures else ""),
            code="insufficient_memory",
        )
    longest = bisect.bisect_right(range(request.max_tokens + 1), room, key=needed) - 1
    if longest == request.max_tokens:
        return request
    return replace(request, max_tokens=longest, thinking=request.thinking.within(longest))


def _reserved_bytes(model: PooledModel, lengths: dict[Sequence, int]) -> int:
    sizes, abilities, settings = model.sizes, model.scheduler.abilities, model.scheduler.settings
    total = 0
    for sequence, length in lengths.items():
        grows = sequence.request.max_tokens > RESERVED_AT_ONCE
        snapshots = max(sequence.num_snapshots, sequence.request.max_snapshots)
        total += _request_bytes(sizes, settings, length, snapshots, grows=grows)
        total += _picture_bytes(sizes, sequence.request) if sequence.needs_tower else 0
    if len(lengths) < 2 or not abilities.batches:
        return total
    # A shared buffer pads its rows. When a batch changes it is copied, and for a moment both copies exist.
    longest = max(lengths.values())
    for sequence, length in lengths.items():
        if not abilities.grouped or len(sequence.tokens) <= MAX_SHARED_LENGTH:
            padded = min(longest, length + MAX_LENGTH_GAP) if abilities.grouped else longest
            total += 2 * sizes.context.of(padded) - sizes.context.of(length)
    return total


def _picture_bytes(sizes: ModelSizes, request: GenerationRequest) -> int:
    return max(map(sizes.picture_bytes, request.pictures), default=0)


def _picture_advice(size: int) -> str:
    return f" Seeing its pictures takes {format_bytes(size)}, which a lower --image-tokens would lessen."


def _request_bytes(
    sizes: ModelSizes, settings: Settings, length: int, num_snapshots: int, *, grows: bool
) -> int:
    has_cache = settings.cache_size != 0
    reads_disk = has_cache and settings.disk_cache_size and length >= SHORTEST_ON_DISK
    one_at_a_time = max(
        sizes.pass_bytes(MIN_WIDTH, length, samples=True),
        sizes.context.of_largest_layer(length) if grows else 0,
        _BLOCKS_IN_A_READ * (sizes.context.of(BLOCK) - sizes.snapshot.of(BLOCK)) if reads_disk else 0,
    )
    copies = 1 + (num_snapshots if has_cache else 0)  # a pass makes new ones of the layers in a snapshot
    return sizes.context.of(length) + copies * sizes.snapshot.of(length) + one_at_a_time
