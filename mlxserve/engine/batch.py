"""The step loop. Every model, route and decoding mode goes through `Batch.step`."""

from typing import cast

import mlx.core as mx

from mlxserve.cache.state import ModelState
from mlxserve.engine.sequence import LONGEST_RIDE, Sequence
from mlxserve.runner.model import Model

_STEPS_BETWEEN_EVALUATIONS = 256


class Batch:
    """Rows that step together. While it lasts it holds their state; a lone row's is used as it is."""

    def __init__(self, network: Model, rows: list[Sequence]) -> None:
        self.rows = rows
        self._network = network
        self._lone = rows[0] if len(rows) == 1 else None
        self._state = self._lone.state if self._lone else ModelState.merge([row.take_state() for row in rows])
        # Streamed experts wait in every layer anyway, and a wasted pass would be read from disk.
        self._may_run_ahead = self._state.can_rewind and not network.experts
        self._choosers: list[tuple[Sequence, tuple[mx.array, ...]]] = []
        self._chosen = mx.zeros(0)  # one token for each chooser, perhaps still computing
        self._is_greedy = all(row.sampler.is_argmax for row in rows)
        self._steps = 0

    @property
    def must_regroup(self) -> bool:
        longest_ride = len(self.rows[0].tokens) if self._lone else LONGEST_RIDE
        return any(row.done or row.overfed or row.pending > longest_ride for row in self.rows)

    def step(self) -> None:
        """Submit the next pass on the lazy tokens, then read them: the GPU never waits for Python."""
        lone = self._lone
        if lone and self._choosers and not lone.has_output:
            self._read(already_fed=False)  # someone is waiting for the first token, so it goes out at once
            return
        speculator = lone.speculator if lone and self._state.can_rewind else None
        if speculator and not speculator.should_draft():
            speculator = None
        if speculator or not self._may_run_ahead or all(row.tokens_left <= 1 for row in self.rows):
            self._read(already_fed=False)
            if self.must_regroup:
                return
        draft = []
        if speculator and lone and lone.pending <= 2 * LONGEST_RIDE:
            draft = speculator.draft(lone.tokens_left - 1)

        inputs = self._inputs(draft)
        logits = self._state.forward(self._network.model, inputs)
        logits = logits[0, -len(draft) - 1 :] if draft else logits[:, -1]
        self._steps += 1
        # Most steps need no steering, and then choosing now saves a second submission.
        likeliest = mx.argmax(logits, axis=-1) if self._is_greedy else None
        everything = [] if self._steps % _STEPS_BETWEEN_EVALUATIONS else self._state.arrays()
        mx.async_eval(logits if likeliest is None else likeliest, everything)
        for row in self.rows:
            row.num_computed += inputs.shape[1]

        if lone and speculator and draft:
            accepted = self._verify(lone, logits, likeliest, draft)
            if accepted < len(draft):
                lone.num_computed -= self._state.rewind(len(draft) - accepted)
            speculator.record(len(draft), accepted)
        else:
            self._read(already_fed=True)
            self._choose(logits, likeliest)

    def dissolve(self) -> list[Sequence]:
        """Hand each row its own state again, with nothing in it that is not in its tokens."""
        self._read(already_fed=False)
        for index, row in enumerate(self.rows):
            row.state = self._state if self._lone else self._state.extract(index)
            if row.overfed:
                row.num_computed -= row.state.rewind(row.overfed)
                row.overfed = 0
        return self.rows

    def _inputs(self, draft: list[int]) -> mx.array:
        if len(self._choosers) == len(self.rows):
            return self._chosen[:, None]
        if self._lone:
            return mx.array([self._lone.tokens[self._lone.num_computed :] + draft])
        # Rows with known tokens to catch up on, such as a forced tail, ride along one token a step.
        lazy = {row: self._chosen[index : index + 1] for index, (row, _) in enumerate(self._choosers)}
        tokens = [
            lazy[row] if row in lazy else mx.array([row.tokens[row.num_computed]], mx.uint32)
            for row in self.rows
        ]
        return mx.concatenate(tokens)[:, None]

    def _read(self, *, already_fed: bool) -> None:
        choosers, self._choosers = self._choosers, []
        tokens = cast(list[int], self._chosen.tolist()) if choosers else []
        for (row, scores), token in zip(choosers, tokens, strict=True):
            if not row.accept(token, scores) and already_fed:
                row.overfed = 1

    def _choose(self, logits: mx.array, likeliest: mx.array | None) -> None:
        ready = [index for index, row in enumerate(self.rows) if not (row.done or row.overfed or row.pending)]
        are_unsteered = len(ready) == len(self.rows) and all(row.takes_argmax for row in self.rows)
        if likeliest is not None and are_unsteered:
            self._choosers, self._chosen = [(row, ()) for row in self.rows], likeliest
            return
        tokens = []
        for index in ready:
            row = self.rows[index]
            try:
                choice = row.choose(logits[index : index + 1])
            except Exception as error:
                row.fail(error)
                continue
            tokens.append(choice.token)
            self._choosers.append((row, choice.scores))
        if tokens:
            self._chosen = mx.concatenate(tokens)
            mx.async_eval(self._chosen, [scores for _, scores in self._choosers])

    def _verify(self, row: Sequence, logits: mx.array, likeliest: mx.array | None, draft: list[int]) -> int:
        """Sample each position as a plain step would, while the draft agrees. So no draw changes."""
        greedy = [] if likeliest is None else cast(list[int], likeliest.tolist())
        for index, drafted in enumerate([*draft, None]):
            if row.takes_argmax:
                token, scores = greedy[index], cast(tuple[mx.array, ...], ())
            else:
                choice = row.choose(logits[index : index + 1])
                token, scores = cast(int, choice.token.item()), choice.scores
            length = len(row.tokens)
            if not row.accept(token, scores) or token != drafted:
                break
            if row.done or len(row.tokens) > length + 1:  # it ended the reply, or forced a tail
                return index + 1
        return index
