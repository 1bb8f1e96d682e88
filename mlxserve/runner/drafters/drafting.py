"""Keeps a drafter in step with the target's sequences. If it fails on one, that reply goes on without it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import mlx.core as mx

from mlxserve.cache.arrays import eval_sync
from mlxserve.cache.state import ModelState
from mlxserve.engine.generate.step import Chunk
from mlxserve.errors import first_line
from mlxserve.runner.batch.batch import Batch
from mlxserve.runner.drafters.base import Drafter, DraftRow
from mlxserve.runner.drafters.state import DrafterState
from mlxserve.runner.model import Model
from mlxserve.runner.patches.layers import install_taps, tapping
from mlxserve.runner.sequence_state import SequenceState

log = logging.getLogger(__name__)

MAX_BACKLOG = 64
"""While a sequence is not drafting, its drafter catches up this many tokens at a time, which is cheaper."""


class Drafting:
    def __init__(self, drafter: Drafter, target: Model, prefix: str, description: str) -> None:
        """`prefix` begins the names of the drafter's layers in the prompt cache."""
        self.drafter, self.prefix, self.description = drafter, prefix, description
        install_taps(drafter.taps)
        self.example = self._new_state()
        """A state whose one pass is never evaluated, so that its shapes are known."""
        self.hidden_bytes = self._trace(target)
        """The size of the hidden state that the drafter reads for each token."""

    @property
    def reads_prefills(self) -> bool:
        """Whether it needs a prefill's hidden states. If not, a prefill may skip the target's last layers."""
        return bool(self.drafter.taps and self.example.caches)

    def attach(self, context: ModelState) -> DrafterState:
        context.carry(state := self._new_state())
        return state

    def draft(self, batch: Batch, chunks: dict[SequenceState, Chunk]) -> dict[SequenceState, mx.array]:
        """Make the drafts for the target's next pass. `chunks` is in the order of the batch's rows."""
        rows = {}
        for row, (sequence, chunk) in enumerate(chunks.items()):
            if sequence.before_trial:
                continue
            state = _state_of(sequence)
            state.grow(len(sequence.tokens) + chunk.width, chunk.reserved)
            # A drafter with taps needs the hidden state before the last token, which no pass has made yet.
            will_draft = chunk.draft_depth and not (self.drafter.taps and len(chunk.tokens) > 1)
            backlog = max(len(sequence.tokens) - state.length, state.num_held)
            if (will_draft and self.drafter.taps) or backlog >= MAX_BACKLOG:
                self._catch_up(sequence)
            if will_draft and not state.has_failed:
                rows[sequence] = DraftRow(state, _unseen(sequence, chunk), partial(batch.read, row))
        return self._draft_rows(rows, chunks) if rows else {}

    @contextmanager
    def capturing(self, widths: dict[SequenceState, int]) -> Iterator[None]:
        """Keep the hidden states of the target's pass. Its tokens must not be in the sequences yet."""
        with tapping(self.drafter.taps) as outputs:
            yield
        if outputs:
            hidden = mx.concatenate(outputs, axis=-1)
            for row, (sequence, width) in enumerate(widths.items()):
                if not sequence.before_trial:
                    _state_of(sequence).note_pass(len(sequence.tokens), hidden[row : row + 1, :width])

    def complete(self, sequence: SequenceState) -> None:
        """Give every layer an entry for every token, as the prompt cache needs, and wait for that."""
        self._catch_up(sequence)
        if (state := _state_of(sequence)).has_failed:
            state.blank(self.example, len(sequence.tokens))
        eval_sync(state.arrays())

    def _draft_rows(
        self, rows: dict[SequenceState, DraftRow], chunks: dict[SequenceState, Chunk]
    ) -> dict[SequenceState, mx.array]:
        with self._disabling_on_failure([row.state for row in rows.values()]):
            drafted = self.drafter.draft(list(rows.values()), max(chunks[each].draft_depth for each in rows))
            drafts = {each: drafted[row, : chunks[each].draft_depth] for row, each in enumerate(rows)}
            # Submitted before the target's pass, so that reading a draft need not wait for that.
            mx.async_eval(list(drafts.values()), [row.state.arrays() for row in rows.values()])
            return drafts
        return {}  # the drafter failed

    def _catch_up(self, sequence: SequenceState) -> None:
        """Give the drafter all the tokens that the target has computed.

        None may be rolled back afterwards.
        """
        state, end = _state_of(sequence), len(sequence.tokens)
        hidden = state.take_hidden(end)
        if state.length >= end:
            return
        if not state.has_failed:
            with self._disabling_on_failure([state]):
                self.drafter.remember(state, mx.array([sequence.tokens[state.length :]], mx.uint32), hidden)
                state.shrink_windows()
                mx.async_eval(state.arrays())
        state.length = end

    def _new_state(self) -> DrafterState:
        return DrafterState(self.drafter.new_caches(), self.prefix)

    def _trace(self, target: Model) -> int:
        """Returns the bytes of a token's hidden state.

        Raises if the drafter's shapes do not fit the target.
        """
        context, tokens = target.new_state(), mx.zeros((1, 2), mx.uint32)
        batch = Batch([context], [0], [1], tokens.size)
        with tapping(self.drafter.taps) as outputs, target.without_reads():
            batch.forward(target.forward, tokens, [tokens.size])
        hidden = mx.concatenate(outputs, axis=-1) if outputs else mx.zeros((1, 0, 0))
        self.drafter.remember(self.example, tokens, hidden)
        self.example.length = tokens.size
        if self.drafter.taps:
            self.drafter.draft([DraftRow(self.example, [0], partial(batch.read, 0))], depth=1)
        return hidden.nbytes // tokens.size

    @contextmanager
    def _disabling_on_failure(self, states: list[DrafterState]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning("Drafting failed, and the reply goes on without it: %s", first_line(error))
            for state in states:
                state.has_failed = True


def _state_of(sequence: SequenceState) -> DrafterState:
    assert sequence.drafter
    return sequence.drafter


def _unseen(sequence: SequenceState, chunk: Chunk) -> list[int]:
    """The tokens that the drafter lacks. A small model is ahead if the target took back a whole pass."""
    length = _state_of(sequence).length
    return [*sequence.tokens[length:], *chunk.tokens[max(0, length - len(sequence.tokens)) :]]
