"""The one memory budget, for the weights and requests of all models. These functions change nothing.

Each running request has a reservation. The prompt cache may use what the reservations leave, and the next
forward pass may use what the cache leaves.
"""

import bisect
from dataclasses import dataclass, replace
from enum import Enum, auto

from mlxserve.cache.footprint import BLOCK
from mlxserve.cache.grouping import MAX_LENGTH_GAP, MAX_SHARED_LENGTH
from mlxserve.cache.policy import SHORTEST_ON_DISK
from mlxserve.config.settings import Settings
from mlxserve.engine.generate.prefill import CAUTIOUS_CHUNK, MIN_CHUNK
from mlxserve.engine.generate.request import GenerationRequest
from mlxserve.engine.generate.scheduler import Scheduler
from mlxserve.engine.generate.sequence import RESERVED_AT_ONCE, Sequence
from mlxserve.engine.sizes import MIN_WIDTH, ModelSizes
from mlxserve.errors import RequestError
from mlxserve.system.host import format_bytes

SHORTEST_REPLY = 64
"""A prompt is refused if it leaves memory for fewer tokens of reply than this."""
_MAX_SLACK = 512 * 2**20
_SLACK_SHARE = 16
_BLOCKS_IN_A_READ = 3  # a disk read holds this file, its arrays, and the next file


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
    """The model is to be unloaded as soon as it has no requests."""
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
    """Memory that is left out of the budget, because MLX keeps freed buffers for reuse."""
    return max(0, min(_MAX_SLACK, (capacity - weight_bytes) // _SLACK_SHARE))


def room_beside(capacity: int, weight_bytes: int) -> int:
    return capacity - weight_bytes - slack_bytes(capacity, weight_bytes)


def least_capacity(sizes: ModelSizes, settings: Settings) -> int:
    """The least memory in which a model could answer a very short prompt."""
    request = _request_bytes(sizes, settings, 2 * SHORTEST_REPLY, num_snapshots=0, grows=False)
    return sizes.weight_bytes + request * _SLACK_SHARE // (_SLACK_SHARE - 1) + 1


def unreserved_bytes(models: list[PooledModel], capacity: int, wanting: Sequence | None = None) -> int:
    """The memory that weights and reservations leave, now or once `wanting` has its next reservation."""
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
    """The memory that the prompt cache should leave free, since prefill is very slow in narrow chunks."""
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

    This way the oldest request can always finish, and its thinking is cut in time for an answer.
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
    sizes, settings = model.sizes, model.scheduler.settings
    total = 0
    for sequence, length in lengths.items():
        grows = sequence.request.max_tokens > RESERVED_AT_ONCE
        snapshots = max(sequence.num_snapshots, sequence.request.max_snapshots)
        total += _request_bytes(sizes, settings, length, snapshots, grows=grows)
        total += _picture_bytes(sizes, sequence.request) if sequence.needs_tower else 0
    if len(lengths) > 1 and model.scheduler.abilities.batches:
        total += _shared_buffer_bytes(model, lengths)
    return total


def _shared_buffer_bytes(model: PooledModel, lengths: dict[Sequence, int]) -> int:
    """A shared buffer pads its rows, and exists twice while it is copied for a changed batch."""
    sizes, abilities, total = model.sizes, model.scheduler.abilities, 0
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
    # A pass, the growth of a buffer and a disk read never overlap, so only the largest counts.
    scratch = max(
        sizes.pass_bytes(MIN_WIDTH, length, samples=True),
        sizes.context.of_largest_layer(length) if grows else 0,
        _BLOCKS_IN_A_READ * (sizes.context.of(BLOCK) - sizes.snapshot.of(BLOCK)) if reads_disk else 0,
    )
    # The 1 is for a pass, which makes new arrays for the layers that a snapshot holds.
    copies = 1 + (num_snapshots if has_cache else 0)
    return sizes.context.of(length) + copies * sizes.snapshot.of(length) + scratch
