"""The memory that a model's requests reserve. These functions change nothing."""

import bisect
from dataclasses import replace

from mlxserve.cache.footprint import BLOCK
from mlxserve.cache.grouping import MAX_LENGTH_GAP, MAX_SHARED_LENGTH, SPARE_SLOTS
from mlxserve.cache.policy import SHORTEST_ON_DISK
from mlxserve.config.settings import Settings
from mlxserve.engine.generate.chunk_sizes import CAUTIOUS_CHUNK, MIN_CHUNK
from mlxserve.engine.generate.request import GenerationRequest
from mlxserve.engine.generate.scheduler import Scheduler
from mlxserve.engine.generate.sequence import RESERVED_AT_ONCE, Sequence
from mlxserve.engine.generate.step import Abilities
from mlxserve.engine.sizes import MIN_WIDTH, ModelSizes
from mlxserve.errors import RequestError
from mlxserve.system.host import format_bytes

SHORTEST_REPLY = 64
"""A prompt is refused if it leaves memory for fewer tokens of reply than this."""
_MAX_SLACK = 512 * 2**20
_SLACK_SHARE = 16
_BLOCKS_IN_A_READ = 3  # a disk read holds this file, its arrays, and the next file


def slack_bytes(capacity: int, weight_bytes: int) -> int:
    """Memory that is left out of the ledger, because MLX keeps freed buffers for reuse."""
    return max(0, min(_MAX_SLACK, (capacity - weight_bytes) // _SLACK_SHARE))


def room_beside(capacity: int, weight_bytes: int) -> int:
    return capacity - weight_bytes - slack_bytes(capacity, weight_bytes)


def least_capacity(sizes: ModelSizes, settings: Settings) -> int:
    """The least memory in which a model could answer a very short prompt."""
    request = _request_bytes(sizes, settings, 2 * SHORTEST_REPLY, num_snapshots=0, grows=False)
    return sizes.weight_bytes + request * _SLACK_SHARE // (_SLACK_SHARE - 1) + 1


def prefill_bytes(sizes: ModelSizes, scheduler: Scheduler) -> int:
    """The memory that the prompt cache should leave free, since prefill is very slow in narrow chunks."""
    settings = scheduler.settings
    chunk = settings.prefill_size if scheduler.abilities.streams_experts else CAUTIOUS_CHUNK
    # Without a disk, what is evicted is lost, which costs more than narrow chunks do.
    chunk = min(chunk if settings.disk_cache_size else MIN_CHUNK, settings.prefill_size)
    prefilling = (sequence for sequence in scheduler.running.values() if sequence.needs_prefill)
    return max(
        (sizes.pass_bytes(min(chunk, each.num_pending), len(each.tokens)) for each in prefilling), default=0
    )


def fit_alone(
    request: GenerationRequest, sizes: ModelSizes, settings: Settings, capacity: int
) -> GenerationRequest:
    """The request, with no more snapshots and no longer a reply than the model could give it alone.

    This way the oldest request can always finish, and its thinking is cut in time for an answer.
    """
    tower = sizes.tower.weight_bytes if request.pictures else 0
    room, prompt = room_beside(capacity, sizes.weight_bytes + tower), len(request.prompt)
    for_pictures = _picture_bytes(sizes, request)
    forced = request.thinking.overhead.thinking - request.thinking.optional_tokens
    shortest = min(request.max_tokens, SHORTEST_REPLY + forced)

    def needed(reply: int) -> int:
        snapshots, grows = request.max_snapshots, reply > RESERVED_AT_ONCE
        held = _request_bytes(sizes, settings, prompt + reply, snapshots, grows=grows)
        return held + for_pictures + _mark_bytes(sizes, request, prompt + reply)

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


def reserved_bytes(sizes: ModelSizes, scheduler: Scheduler, lengths: dict[Sequence, int]) -> int:
    """The memory of one model's sequences, if each has reserved that many tokens."""
    total = 0
    for sequence, length in lengths.items():
        grows = sequence.request.max_tokens > RESERVED_AT_ONCE
        snapshots = max(sequence.num_snapshots, sequence.request.max_snapshots)
        total += _request_bytes(sizes, scheduler.settings, length, snapshots, grows=grows)
        total += _mark_bytes(sizes, sequence.request, length)
        total += _picture_bytes(sizes, sequence.request) if sequence.needs_tower else 0
    if len(lengths) > 1 and scheduler.abilities.batches:
        total += _shared_buffer_bytes(sizes, scheduler.abilities, lengths)
    return total


def _shared_buffer_bytes(sizes: ModelSizes, abilities: Abilities, lengths: dict[Sequence, int]) -> int:
    """A shared buffer pads its rows, and exists twice while it is copied for a changed batch."""
    total, longest = 0, max(lengths.values())
    spare = SPARE_SLOTS * (sizes.context.of(1) - sizes.context.of(0))
    for sequence, length in lengths.items():
        if not abilities.grouped or len(sequence.tokens) <= MAX_SHARED_LENGTH:
            padded = min(longest, length + MAX_LENGTH_GAP) if abilities.grouped else longest
            total += 2 * (sizes.context.of(padded) + spare) - sizes.context.of(length)
    return total


def _mark_bytes(sizes: ModelSizes, request: GenerationRequest, length: int) -> int:
    """The layers that cannot be cut back are copied for a trial."""
    return sizes.snapshot.of(length) if request.makes_trials else 0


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
    # A pass makes new arrays for the layers that a snapshot holds, so it takes as much as one more snapshot.
    copies = 1 + (num_snapshots if has_cache else 0)
    return sizes.context.of(length) + copies * sizes.snapshot.of(length) + scratch
