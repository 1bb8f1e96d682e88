"""Gets a row's known tokens into its state, from the cache where it can, and back into the cache after."""

import contextlib

from mlxserve.cache.arrays import eval_sync
from mlxserve.cache.entry import CacheEntry, Snapshot, common_length
from mlxserve.cache.prompt_cache import PromptCache
from mlxserve.cache.state import ModelState
from mlxserve.engine.commands import ModelSpec
from mlxserve.engine.sequence import LONGEST_RIDE, Sequence
from mlxserve.runner import memory
from mlxserve.runner.model import Model

_SPARE_TOKENS = 256
_SHORTEST_OBSERVED_FORK = 16
_SHORTEST_SHARED_PREFILL = 16


class Prefiller:
    def __init__(self, network: Model, model: ModelSpec) -> None:
        self._network = network
        asked = model.settings.cache_size
        limit = memory.default_cache_size(network.weight_bytes) if asked is None else asked
        self.cache = PromptCache(network.new_state(), limit, model.cache_folder, network.number_format)

    def leader_for(self, row: Sequence, running: list[Sequence]) -> Sequence | None:
        """A running row whose prompt has much in common with this one's that the cache does not have yet."""
        if not running or not self.cache.limit or row.has_output:
            return None
        leader = max(running, key=lambda other: _in_common(other, row))
        gain = _in_common(leader, row) - self.cache.length_in_memory(row.prompt_array)
        return leader if gain >= _SHORTEST_SHARED_PREFILL else None

    def has_reached(self, leader: Sequence, row: Sequence) -> bool:
        place = _in_common(leader, row)
        if self.cache.wants_snapshots and leader.num_computed < place and not _has_fork_near(leader, place):
            leader.snapshot_points.add(place)
        return leader.num_computed >= place or leader.is_prefilled

    def share(self, leader: Sequence) -> None:
        with contextlib.suppress(RuntimeError):  # MLX's; the follower then computes it again
            self._store(leader, min(leader.num_computed, len(leader.job.prompt)))

    def resume(self, row: Sequence) -> None:
        row.mark_started()
        # The last token is always computed, since its logits begin the reply.
        hit = self.cache.find(row.tokens[:-1])
        if row.job.is_prewarm and hit.shared == len(row.tokens) - 1:
            row.done = True
        state, cached = self._network.new_state(), 0 if row.done else len(hit.context)
        if cached:
            hit.context.restore(state, spare=len(row.tokens) - cached + _SPARE_TOKENS)
        if self.cache.wants_snapshots:
            row.snapshots |= {at: snapshot for at, snapshot in hit.context.snapshots.items() if at == cached}
            row.snapshot_points = {fork for fork in row.job.snapshot_points if fork > cached}
            if hit.shared >= cached + _SHORTEST_OBSERVED_FORK and not _has_fork_near(row, hit.shared):
                row.snapshot_points.add(hit.shared)
        eval_sync(state.arrays())
        row.resume(state, cached, hit.shared)

    def advance(self, row: Sequence, most_tokens: int) -> int:
        """Feed one chunk, stopping at a fork. The last token is left to the step."""
        start = row.num_computed
        self._feed(
            row, min(start + most_tokens, len(row.tokens) - 1, *(f for f in row.snapshot_points if f > start))
        )
        if row.num_computed in row.snapshot_points:
            row.snapshots[row.num_computed] = Snapshot.of(row.state)
        return row.num_computed - start

    def short_prompts(self, rows: list[Sequence], quota: int) -> list[Sequence]:
        """Of rows sorted by length, those too short to fill a pass alone, with no fork to stop at."""
        plain = [
            row for row in rows if row.job.limit and max(row.snapshot_points, default=0) <= row.num_computed
        ]
        return plain[: quota // plain[0].pending] if plain and plain[0].pending > LONGEST_RIDE else []

    def advance_together(self, rows: list[Sequence]) -> int:
        """As far as the shortest goes, so that there is no padding."""
        width = min(row.pending for row in rows) - 1
        state = ModelState.merge([row.take_state() for row in rows])
        self._network.prefill(
            state, *(row.tokens[row.num_computed : row.num_computed + width] for row in rows)
        )
        for index, row in enumerate(rows):
            row.state, row.num_computed, row.may_ride = state.extract(index), row.num_computed + width, True
        return width * len(rows)

    def keep(self, row: Sequence) -> None:
        """Store all that was computed, even for a client that left: it may well try again."""
        if not self.cache.limit or not row.num_computed:
            return
        if row.has_output and not row.reply_may_return:
            length = min(row.num_computed, len(row.job.prompt))
        else:
            if row.has_output and 1 < row.pending <= _SPARE_TOKENS:
                self._feed(row, len(row.tokens))
            length = row.num_computed
            if self.cache.wants_snapshots and length not in row.snapshots:
                row.snapshots[length] = Snapshot.of(row.state)
        self._store(row, length)

    def _store(self, row: Sequence, length: int) -> None:
        context = CacheEntry.of(row.state, row.tokens[:length], row.snapshots)
        self.cache.store(context, row.job.snapshot_points, row.job.purpose)

    def _feed(self, row: Sequence, end: int) -> None:
        self._network.prefill(row.state, row.tokens[row.num_computed : end])
        row.num_computed = end


def _has_fork_near(row: Sequence, place: int) -> bool:
    return any(place - _SHORTEST_OBSERVED_FORK < fork <= place for fork in row.snapshot_points)


def _in_common(first: Sequence, second: Sequence) -> int:
    return common_length(first.prompt_array[:-1], second.prompt_array[:-1])
