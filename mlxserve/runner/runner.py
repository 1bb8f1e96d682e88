"""Runs one model's steps. Every model, route and decoding mode goes through `ModelRunner.execute`."""

import contextlib
import logging
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from mlxserve.cache.arrays import eval_sync
from mlxserve.cache.entry import Snapshot
from mlxserve.cache.index import DiskIndex
from mlxserve.cache.prompt_cache import PromptCache, is_exhausted
from mlxserve.engine.generate.request import GenerationRequest, LanguageModel
from mlxserve.engine.generate.step import Abilities, CacheHit, Chunk, Step, StepResult, Store
from mlxserve.errors import MlxserveError, first_line
from mlxserve.models.vision import VisionSpec
from mlxserve.runner import memory
from mlxserve.runner.batch.attention import Windows
from mlxserve.runner.batch.batch import Batch, Forward
from mlxserve.runner.batch.batches import Batches
from mlxserve.runner.drafters.drafting import Drafting
from mlxserve.runner.drafters.opening import open_drafting
from mlxserve.runner.draws import LazyDraw
from mlxserve.runner.experts.streamer import Interrupted
from mlxserve.runner.opening import open_model
from mlxserve.runner.probe import probe
from mlxserve.runner.sequence_state import BeforeTrial, SequenceState
from mlxserve.runner.share import Share
from mlxserve.runner.sizing import check_fit, sizes_of
from mlxserve.runner.transfers import Transfers
from mlxserve.runner.vision.families import open_family
from mlxserve.runner.vision.runner import VisionRunner

log = logging.getLogger(__name__)

_PASSES_BETWEEN_EVALUATIONS = 256

Rows = dict[SequenceState, Chunk]
"""Each sequence's chunk in a pass, in the order of the batch's rows."""


@dataclass(slots=True)
class PendingStep:
    partial: StepResult
    draws: dict[str, LazyDraw]
    shown_drafts: dict[str, Any]

    def result(self) -> StepResult:
        self.partial.shown_drafts = {key: draft.tolist() for key, draft in self.shown_drafts.items()}
        self.partial.drawn = {sequence_id: draw.read() for sequence_id, draw in self.draws.items()}
        return self.partial


class ModelRunner:
    def __init__(
        self, spec: LanguageModel, cache: PromptCache, disk_index: DiskIndex, share: Share | None = None
    ) -> None:
        self.model = open_model(spec.checkpoint, spec.settings, share)
        check_fit(self.model, spec.settings)
        self._drafting = open_drafting(spec, self.model)
        self.sizes = sizes_of(self.model, self._drafting)
        self._vision: VisionRunner | None = None
        if isinstance(vision := spec.spec.vision, VisionSpec):
            family = open_family(vision, spec.vocabulary)
            self._vision = VisionRunner(family, self.model, memory.capacity(spec.settings))
            self.sizes = replace(self.sizes, tower=self._vision.sizes)
        self.abilities = Abilities()
        self._cache = cache
        self._states: dict[str, SequenceState] = {}
        self._spec, self._disk_index = spec, disk_index
        self.transfers = self._open_transfers()
        self._loading: Iterator[None] | None = None
        self.is_loading = False
        self._batches = Batches()
        self._num_passes = 0

    @property
    def lengths(self) -> dict[str, int]:
        return {sequence_id: len(state.tokens) for sequence_id, state in self._states.items()}

    def set_other_windows(self, other_windows: Windows) -> None:
        self._batches.other_windows = other_windows

    def load_slice(self) -> Abilities | None:
        self._loading = self._loading or self._load()
        try:
            return self.abilities if is_exhausted(self._loading) else None
        except Exception as error:
            raise MlxserveError(f"Cannot load {self.model.checkpoint.name}: {first_line(error)}") from error

    def take_restored(self) -> dict[str, CacheHit | Exception]:
        return self.transfers.take_restored()

    def cached_length(self, request: GenerationRequest) -> int:
        return self.transfers.cached_length(request)

    def is_worth_prewarming(self, request: GenerationRequest, room: int) -> bool:
        return self.transfers.is_worth_prewarming(request, room)

    def drop_tower(self) -> None:
        if self._vision:
            self._vision.drop_tower()

    def recover(self, error: Exception) -> None:
        self.transfers.recover(error)

    def execute(self, step: Step, is_called_off: Callable[[], bool] = lambda: False) -> PendingStep:
        result = StepResult()
        if step.rollbacks:
            self._batches.rollback({self._states[key]: count for key, count in step.rollbacks.items()})
        for sequence_id in step.rewinds:
            self._rewind(self._states[sequence_id])
        for store in step.stores:
            self._store(store, is_freed=store.id in step.frees)
        for sequence_id in step.frees:
            self._free(sequence_id)
        for restore in step.restores:
            self.transfers.restore(restore)
        if step.encode and self._vision:
            result.is_encoded = self._vision.encode_slice(self._states[step.encode.id], step.encode.picture)
        draws = {draw.id: LazyDraw.of(draw, self._states[draw.id]) for draw in step.draws}
        if draws:  # submitted by themselves, so that reading them need not wait for the pass
            mx.async_eval([draw.arrays for draw in draws.values()])
        if step.is_prefill and self.model.experts:
            self._forward_unless_called_off(step, result, is_called_off)
        elif step.chunks:
            self._forward(step, draws, result)
        shown = {chunk.id: self._states[chunk.id].draft for chunk in step.chunks if chunk.shows_draft}
        return PendingStep(result, draws, {key: draft for key, draft in shown.items() if draft is not None})

    def _forward_unless_called_off(
        self, step: Step, result: StepResult, is_called_off: Callable[[], bool]
    ) -> None:
        """A chunk that reads all the experts can take half a minute, which a cancel should not wait for."""
        marks = {}
        for chunk in step.chunks:
            self._batches.release(state := self._states[chunk.id])
            marks[state] = state.context.mark()
        try:
            with self.model.interruptible(is_called_off):
                self._forward(step, {}, result)
        except Interrupted:
            for state, mark in marks.items():
                self._batches.release(state)
                state.context.rewind(mark)
            result.is_interrupted = True

    def _forward(self, step: Step, draws: dict[str, LazyDraw], result: StepResult) -> None:
        chunks = {self._states[chunk.id]: chunk for chunk in step.chunks}
        for state, chunk in chunks.items():
            if chunk.marks:
                self._mark(state)
        asked_widths = {state: chunk.width for state, chunk in chunks.items()}
        batch, rows = self._batches.gather(asked_widths, grouped=self.abilities.grouped)
        chunks = {state: chunks[state] for state in rows}
        for state, chunk in chunks.items():
            state.context.grow(len(state.tokens) + chunk.width, chunk.reserved)
        drafts = self._drafting.draft(batch, chunks) if self._drafting else {}
        for state, chunk in chunks.items():
            state.draft = mx.array(chunk.draft, mx.uint32) if chunk.draft else drafts.get(state)
            result.num_drafted[chunk.id] = state.num_drafted
        inputs = _inputs(chunks, draws)
        if step.is_prefill:
            self._prefill(batch, inputs, chunks)
        else:
            self._decode(batch, inputs, chunks)
        if self.model.experts:
            result.expert_counts = self.model.experts.take_counts()
            result.expert_counts["tokens"] = sum(chunk.width for chunk in step.chunks)

    def _prefill(self, batch: Batch, inputs: mx.array, chunks: Rows) -> None:
        """Only the state is evaluated, so the logits are never computed."""
        drafting, widths = self._drafting, _widths(chunks)
        with drafting.capturing(widths) if drafting and drafting.reads_prefills else self.model.state_only():
            batch.forward(self._forward_for(widths), inputs, list(widths.values()))
        for state in widths:
            state.context.shrink_windows()
        eval_sync(batch.arrays())
        for state, chunk in chunks.items():
            state.tokens += chunk.tokens
            if drafting:
                drafting.complete(state)
            if chunk.snapshot:
                self._snapshot(state)
        mx.clear_cache()

    def _decode(self, batch: Batch, inputs: mx.array, chunks: Rows) -> None:
        widths = _widths(chunks)
        may_roll_back = self.abilities.rollback == "token" and any(state.num_drafted for state in widths)
        with self._drafting.capturing(widths) if self._drafting else contextlib.nullcontext():
            logits = batch.forward(
                self._forward_for(widths), inputs, list(widths.values()), record=may_roll_back
            )
        self._num_passes += 1
        # Cache state that the logits do not depend on would otherwise stay lazy, and hold Metal buffers.
        evaluates_state = self._num_passes % _PASSES_BETWEEN_EVALUATIONS == 0
        mx.async_eval(logits, batch.arrays() if evaluates_state else [])
        for row, (state, width) in enumerate(widths.items()):
            state.logits = logits[row, width - 1 - state.num_drafted : width]
            state.tokens += chunks[state].tokens

    def _forward_for(self, widths: dict[SequenceState, int]) -> Forward:
        if self._vision and any(state.request.pictures for state in widths):
            return self._vision.forward_for(widths)
        return self.model.forward

    def _mark(self, state: SequenceState) -> None:
        layers = None
        if self.transfers.model_cache.needs_snapshots:  # in a cluster, this is the same on every rank
            self._batches.release(state)
            state.context.compact()
            layers = state.context.mark()
        state.before_trial = BeforeTrial(len(state.tokens), layers)

    def _rewind(self, state: SequenceState) -> None:
        before, state.before_trial = state.before_trial, None
        assert before
        if before.layers is None:
            self._batches.rollback({state: len(state.tokens) - before.length})
        else:
            self._batches.release(state)
            state.context.rewind(before.layers)
            del state.tokens[before.length :]

    def _snapshot(self, state: SequenceState) -> None:
        if self.abilities.needs_snapshots and len(state.tokens) not in state.snapshots:
            self._batches.release(state)
            state.snapshots[len(state.tokens)] = Snapshot.of(state.context)

    def _store(self, store: Store, *, is_freed: bool) -> None:
        state = self._states[store.id]
        try:
            self._batches.release(state)
            if self._drafting:
                self._drafting.complete(state)
            if store.snapshot:
                self._snapshot(state)
            self.transfers.store(state, store.length, is_freed=is_freed)
        except Exception as error:
            self.transfers.recover_from_store(store.id, error)

    def _free(self, sequence_id: str) -> None:
        self.transfers.abandon(sequence_id)
        if state := self._states.pop(sequence_id, None):
            state.tower_work = None  # the generator refers to the state, and the cycle would keep both
            self._batches.release(state)

    def _load(self) -> Generator[None, None, None]:
        self.is_loading = True
        yield from self.model.load()
        if self._drafting:
            yield from self._load_drafter(self._drafting)
        drafter = self._drafting.drafter if self._drafting else None
        model_cache = self.transfers.model_cache
        with self.model.without_reads():  # the probe is about caches, in which experts play no part
            probed = yield from probe(self.model)
        self.abilities = replace(
            probed,
            streams_experts=self.model.experts is not None,
            needs_snapshots=model_cache.needs_snapshots and model_cache.limit != 0,
            max_draft_depth=drafter.max_depth if drafter else 0,
            drafts_from_hidden=bool(drafter and drafter.taps),
        )
        self._cache.add_model(model_cache)
        self.is_loading = False

    def _load_drafter(self, drafting: Drafting) -> Iterator[None]:
        """A head that was merely found never keeps its model from serving. Its memory stays reserved."""
        try:
            yield from drafting.drafter.weights.load()
        except Exception as error:
            problem = f"Cannot read {drafting.description}: {first_line(error)}"
            if self._spec.drafter and self._spec.drafter.is_required:
                raise MlxserveError(problem) from error
            log.warning("Going without a drafter. %s", problem)
            self._drafting = None
            self.transfers = self._open_transfers()
        else:
            log.info("Drafting with %s", drafting.description)

    def _open_transfers(self) -> Transfers:
        return Transfers(self.model, self._drafting, self._spec, self._cache, self._disk_index, self._states)


def _widths(chunks: Rows) -> dict[SequenceState, int]:
    """The number of tokens in each row. It includes the draft, so the drafts must be made first."""
    return {state: max(1, len(chunk.tokens)) + state.num_drafted for state, chunk in chunks.items()}


def _inputs(chunks: Rows, draws: dict[str, LazyDraw]) -> mx.array:
    """Each row is its tokens, its draft, and padding. Some of these may still be computing."""
    pieces, width = [], max(_widths(chunks).values())
    for state, chunk in chunks.items():
        if chunk.tokens:
            row = [mx.array(chunk.tokens, mx.uint32)]
        else:
            row = [draws[chunk.id].tokens]
            draws[chunk.id].is_fed = True
        if state.draft is not None:
            row.append(state.draft)
        if padding := width - sum(map(len, row)):
            row.append(mx.zeros(padding, mx.uint32))
        pieces += row
    return mx.concatenate(pieces).reshape(len(chunks), width)
