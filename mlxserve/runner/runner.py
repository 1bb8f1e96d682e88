"""Runs one model's steps. Every model, route and decoding mode goes through `ModelRunner.execute`."""

import logging
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace

import mlx.core as mx

from mlxserve.cache.arrays import eval_sync
from mlxserve.cache.entry import CacheEntry, Snapshot
from mlxserve.cache.footprint import Footprint
from mlxserve.cache.prompt_cache import PromptCache
from mlxserve.engine.device import ModelSizes
from mlxserve.engine.request import ModelSpec
from mlxserve.engine.step import Abilities, CacheHit, Chunk, Restore, Step, StepResult, Store
from mlxserve.errors import MlxserveError, first_line
from mlxserve.runner import memory
from mlxserve.runner.batch.batch import Batch
from mlxserve.runner.batch.batches import Batches
from mlxserve.runner.drafters.small_model import SmallModelDrafter
from mlxserve.runner.draws import LazyDraw
from mlxserve.runner.model import Model
from mlxserve.runner.probe import probe
from mlxserve.runner.sampling import Sampler
from mlxserve.runner.sequence_state import SequenceState

log = logging.getLogger(__name__)

_SPARE_TOKENS = 256
_MAX_DRAFTER_CHUNK = 512
_PASSES_BETWEEN_EVALUATIONS = 256
_EXHAUSTED = object()


@dataclass(slots=True)
class PendingStep:
    so_far: StepResult
    draws: dict[str, LazyDraw]

    def result(self) -> StepResult:
        self.so_far.drawn = {sequence_id: draw.read() for sequence_id, draw in self.draws.items()}
        return self.so_far


class ModelRunner:
    def __init__(self, spec: ModelSpec) -> None:
        settings = spec.settings
        self.model = Model(spec.checkpoint, settings)
        self.model.check_fit()
        self._models = [self.model]
        self._drafter = None
        if spec.draft:
            self._models.append(Model(spec.draft, settings.model_copy(update={"stream_experts": False})))
            chunk = min(settings.prefill_size, _MAX_DRAFTER_CHUNK)
            self._drafter = SmallModelDrafter(self._models[-1], len(spec.vocabulary), chunk)
        self.sizes = ModelSizes(
            weight_bytes=sum(model.weight_bytes for model in self._models),
            context=Footprint(tuple(layer for model in self._models for layer in model.footprint.layers)),
            working_bytes_per_token=self.model.working_bytes_per_token,
        )
        limit: int | None = settings.cache_size
        if limit is None:
            limit = memory.default_cache_size(self.model.weight_bytes)
        self.cache = PromptCache(self.model.new_state(), limit, spec.cache_folder, self.model.number_format)
        self.abilities = Abilities()
        self._loading: Iterator[None] | None = None
        self._saving: Iterator[None] | None = None
        self._states: dict[str, SequenceState] = {}
        self._batches = Batches()
        self._num_passes = 0

    @property
    def cache_bytes(self) -> int:
        return self.cache.size

    def load_slice(self) -> Abilities | None:
        self._loading = self._loading or self._load()
        try:
            return self.abilities if _is_exhausted(self._loading) else None
        except Exception as error:
            raise MlxserveError(f"Cannot load {self.model.checkpoint.name}: {first_line(error)}") from error

    def shrink_cache(self, limit: int) -> None:
        self._saving = None
        self.cache.shrink(limit)

    def save_slice(self) -> bool:
        self._saving = self._saving or self.cache.save()
        if _is_exhausted(self._saving):
            self._saving = None
        return self._saving is not None

    def recover(self, error: Exception) -> None:
        if "alloc" in str(error) or "memory" in str(error).lower():
            self.shrink_cache(self.cache.size // 2)
        memory.probe()

    def execute(self, step: Step) -> PendingStep:
        result = StepResult()
        if step.rollbacks:
            self._batches.rollback({self._states[key]: count for key, count in step.rollbacks.items()})
        for store in step.stores:
            self._store(store)
        for sequence_id in step.frees:
            self._free(sequence_id)
        for restore in step.restores:
            try:
                result.hits[restore.request.id] = self._restore(restore)
            except Exception as error:  # such as nonsense in a model's generation_config.json
                result.errors[restore.request.id] = error
                self.recover(error)
        draws = {draw.id: LazyDraw.of(draw, self._states[draw.id]) for draw in step.draws}
        if draws:  # submitted by themselves, so that reading them need not wait for the pass
            mx.async_eval([draw.arrays for draw in draws.values()])
        if step.chunks:
            self._forward(step, draws, result)
        return PendingStep(result, draws)

    def _forward(self, step: Step, draws: dict[str, LazyDraw], result: StepResult) -> None:
        chunks = {self._states[chunk.id]: chunk for chunk in step.chunks}
        for state, chunk in chunks.items():
            state.draft = self._draft(state, chunk)
            result.num_drafted[chunk.id] = state.num_drafted
        widths = {state: max(1, len(chunk.tokens)) + state.num_drafted for state, chunk in chunks.items()}
        batch, rows = self._batches.gather(widths, grouped=self.abilities.grouped)
        inputs = _inputs([(chunks[state], state.draft) for state in rows], draws, max(widths.values()))
        row_widths = [widths[state] for state in rows]
        if step.is_prefill:
            self._prefill(batch, inputs, row_widths)
        else:
            self._decode(batch, inputs, row_widths, rows)
        for state, chunk in chunks.items():
            state.tokens += chunk.tokens
            if chunk.snapshot:
                self._snapshot(state)
        result.expert_counts = self.model.experts.take_counts() if self.model.experts else None

    def _prefill(self, batch: Batch, inputs: mx.array, widths: list[int]) -> None:
        """Only the state is evaluated, so the logits are never computed."""
        with self.model.state_only():
            batch.forward(self.model.forward, inputs, widths)
        eval_sync(batch.arrays())
        mx.clear_cache()

    def _decode(self, batch: Batch, inputs: mx.array, widths: list[int], rows: list[SequenceState]) -> None:
        may_keep_a_part = self.abilities.rollback == "token" and any(state.num_drafted for state in rows)
        logits = batch.forward(self.model.forward, inputs, widths, record=may_keep_a_part)
        self._num_passes += 1
        mx.async_eval(logits, [] if self._num_passes % _PASSES_BETWEEN_EVALUATIONS else batch.arrays())
        for row, (state, width) in enumerate(zip(rows, widths, strict=True)):
            state.logits = logits[row, width - 1 - state.num_drafted : width]

    def _draft(self, state: SequenceState, chunk: Chunk) -> mx.array | None:
        if self._drafter and chunk.draft_depth:
            return self._drafter.draft(chunk.id, [*state.tokens, *chunk.tokens], chunk.draft_depth)
        return mx.array(chunk.draft, mx.uint32) if chunk.draft else None

    def _restore(self, restore: Restore) -> CacheHit:
        request, tokens = restore.request, restore.tokens
        sampler = Sampler(request.sampling, len(request.prompt))
        state = SequenceState(request, sampler, self.model.new_state(), tokens=[])
        # The last token is always computed, since its logits begin the reply.
        hit = self.cache.find(tokens[:-1])
        if request.is_prewarm and hit.shared == len(tokens) - 1:  # there is nothing to add
            self._states[request.id] = state
            return CacheHit(0, hit.shared)
        cached = len(hit.entry)
        room = len(tokens) - cached + min(request.max_tokens, _SPARE_TOKENS)
        if cached:
            hit.entry.restore(state.context, spare=room)
            eval_sync(state.context.arrays())
        else:
            state.context.reserve(self.model.example_state, room)
        state.tokens = list(tokens[:cached])
        state.snapshots = {at: snapshot for at, snapshot in hit.entry.snapshots.items() if at == cached}
        self._states[request.id] = state
        return CacheHit(cached, hit.shared)

    def _snapshot(self, state: SequenceState) -> None:
        if self.abilities.needs_snapshots and len(state.tokens) not in state.snapshots:
            self._batches.release(state)
            state.snapshots[len(state.tokens)] = Snapshot.of(state.context)

    def _store(self, store: Store) -> None:
        """A failure here costs only a later prefill."""
        state, self._saving = self._states[store.id], None
        try:
            self._batches.release(state)
            if store.snapshot:
                self._snapshot(state)
            snapshots = {at: snapshot for at, snapshot in state.snapshots.items() if at <= store.length}
            entry = CacheEntry.of(state.context, state.tokens[: store.length], snapshots)
            self.cache.store(entry, state.request.snapshot_points, state.request.purpose)
        except Exception as error:
            log.warning("Cannot keep %s in the prompt cache: %s", store.id, first_line(error))
            self.recover(error)

    def _free(self, sequence_id: str) -> None:
        if state := self._states.pop(sequence_id, None):
            self._batches.release(state)
        if self._drafter:
            self._drafter.free(sequence_id)

    def _load(self) -> Generator[None, None, None]:
        for model in self._models:
            yield from model.load()
        self.abilities = replace(
            (yield from probe(self.model)),
            streams_experts=self.model.experts is not None,
            needs_snapshots=self.cache.wants_snapshots,
        )
        if self.model.experts:
            self.model.experts.take_counts()  # the probe's are no request's


def _inputs(rows: list[tuple[Chunk, mx.array | None]], draws: dict[str, LazyDraw], width: int) -> mx.array:
    """Each row is its tokens, its draft, and padding. Some of these may still be computing."""
    pieces = []
    for chunk, draft in rows:
        if chunk.tokens:
            row = [mx.array(chunk.tokens, mx.uint32)]
        else:
            row = [draws[chunk.id].tokens]
            draws[chunk.id].is_fed = True
        if draft is not None:
            row.append(draft)
        if padding := width - sum(map(len, row)):
            row.append(mx.zeros(padding, mx.uint32))
        pieces += row
    return mx.concatenate(pieces).reshape(len(rows), width)


def _is_exhausted(slices: Iterator[None]) -> bool:
    """Does the next slice, if there is one."""
    return next(slices, _EXHAUSTED) is _EXHAUSTED
