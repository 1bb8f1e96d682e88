"""What kinds of batch a loaded model gets right, found by comparing a few with one plain pass."""

import logging
import math
from collections.abc import Generator
from dataclasses import dataclass

import mlx.core as mx

from mlxserve.cache.adapters import RecurrentAdapter
from mlxserve.cache.state import ModelState
from mlxserve.engine.generate.step import Abilities
from mlxserve.errors import MlxserveError
from mlxserve.runner.batch.batch import Batch
from mlxserve.runner.model import Model

log = logging.getLogger(__name__)

# These are relative errors. Half precision rounds differently in each shape of pass, and that can make
# the router pick another expert.
_TOLERANCE, _FLOAT32_TOLERANCE = 0.15, 0.02
_LOOKING_AHEAD = 0.5  # far beyond rounding, since a model that exceeds it is refused
_HEAD_STARTS = [0, 0, 2]
_ROWS, _LENGTH = len(_HEAD_STARTS), 6


@dataclass(frozen=True)
class _Case:
    """Passes of three rows, of which the last has a head start. A pass of one token each follows them."""

    group_sizes: list[int]
    passes: list[list[int]]
    """For each pass, the number of tokens in each row."""
    rollback: list[int] | None = None
    """The number of tokens that each row takes back after the first pass."""


_EVERYTHING = _Case([1, 2], [[4, 6, 3], [2, 1, 2]], rollback=[1, 2, 2])
_BATCH = _Case([3], [[2, 2, 2]])
_GROUPS = _Case([1, 2], [[2, 2, 2]])
_RAGGED = _Case([3], [[5, 5, 3]])
_REPLAY = _Case([3], [[5, 5, 5]], rollback=[0, 0, 2])


def probe(model: Model) -> Generator[None, None, Abilities]:
    """Yields between passes. Most models pass the first case, and so need no other."""
    model.share.all_agree(True)  # wait here for a slower rank: macOS kills GPU work that waits too long
    if model.is_from_mlx_vlm:
        _check_autoregressive(model)
        yield
    if model.example_state.is_opaque:
        return _logged(model, Abilities(batches=False, ragged=False, grouped=False, rollback="none"))
    try:
        reference = _Reference(model)
    except ValueError:  # the model cannot take more than one row
        return _logged(model, Abilities(batches=False, ragged=False, grouped=False, rollback="pass"))
    yield
    if (yield from reference.agrees_with(_EVERYTHING)):
        return Abilities()
    batches = yield from reference.agrees_with(_BATCH)
    ragged = batches and (yield from reference.agrees_with(_RAGGED))
    grouped = batches and (yield from reference.agrees_with(_GROUPS))
    replays = not model.is_recurrent or (yield from reference.agrees_with(_REPLAY))
    return _logged(model, Abilities(batches, ragged, grouped, "token" if replays else "pass"))


def _check_autoregressive(model: Model) -> None:
    """mlx-vlm also has models that look ahead, or that keep a part of their state outside the cache."""
    tokens, state = _arbitrary_tokens(model), model.new_state()
    pieces = [model.forward(tokens[:1, :_LENGTH], state.caches)[0]]
    whole = model.forward(tokens[:1], model.new_state().caches)[0]
    pieces += [model.forward(tokens[:1, at : at + 1], state.caches)[0] for at in range(_LENGTH, len(whole))]
    errors = mx.stack([_relative_error(*pair) for pair in zip(mx.concatenate(pieces), whole, strict=True)])
    # The median of each half, since rounding can send a token or two to other experts.
    if not mx.median(errors.reshape(2, -1), axis=1).max() <= _LOOKING_AHEAD:
        family = model.checkpoint.config["model_type"]
        raise MlxserveError(f"{family} is not autoregressive: token by token, it gives other results.")


def _arbitrary_tokens(model: Model) -> mx.array:
    return (mx.arange(_ROWS * 2 * _LENGTH).reshape(_ROWS, -1) * 37 + 11) % model.vocabulary_size


class _Reference:
    """mlx-lm's own pass over arbitrary tokens, in which no hook acts."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._tokens = _arbitrary_tokens(model)
        state = model.new_state()
        self._logits = model.forward(self._tokens[:, :_LENGTH], state.caches)
        self._recurrent = _recurrent_parts(state)
        mx.eval(self._logits, self._recurrent)

    def agrees_with(self, case: _Case) -> Generator[None, None, bool]:
        try:
            errors = yield from self._errors_of(case)
            largest = float(mx.stack(errors).max())
        except Exception:  # an architecture raises all sorts at a cache that it does not expect
            largest = math.inf
        tolerance = _FLOAT32_TOLERANCE if self._model.dtype == "float32" else _TOLERANCE
        return self._model.share.all_agree(largest <= tolerance)

    def _errors_of(self, case: _Case) -> Generator[None, None, list[mx.array]]:
        states, lengths = [self._model.new_state() for _ in range(_ROWS)], list(_HEAD_STARTS)
        self._model.prefill(self._tokens[-1:, : lengths[-1]], states[-1])
        batch = Batch(states, list(lengths), case.group_sizes, _LENGTH)
        errors = []
        for number, widths in enumerate([*case.passes, [1] * _ROWS]):
            yield
            rollback = case.rollback if number == 0 else None
            inputs = mx.stack([self._tokens[row, at : at + max(widths)] for row, at in enumerate(lengths)])
            logits = batch.forward(self._model.forward, inputs, widths, record=rollback is not None)
            if rollback:
                batch.rollback(rollback)
            for row, start in enumerate(lengths):
                kept = widths[row] - (rollback[row] if rollback else 0)
                errors.append(_relative_error(logits[row, :kept], self._logits[row, start : start + kept]))
                lengths[row] += kept
            mx.eval(errors)
        batch.release()
        return errors + self._recurrent_errors(states, lengths)

    def _recurrent_errors(self, states: list[ModelState], lengths: list[int]) -> list[mx.array]:
        """A wrong recurrent state can hide in the logits of so short a text, so it is compared directly."""
        errors = []
        for row, state in enumerate(states):
            if self._recurrent and lengths[row] == _LENGTH:
                pairs = zip(_recurrent_parts(state), self._recurrent, strict=True)
                by_part = [_relative_error(ours[0], all_rows[row]) for ours, all_rows in pairs]
                errors.append(mx.stack(by_part).mean())
        return errors


def _recurrent_parts(state: ModelState) -> list[mx.array]:
    adapters = [adapter for adapter in state.adapters if isinstance(adapter, RecurrentAdapter)]
    return [array for adapter in adapters for array in adapter.arrays()]


def _relative_error(actual: mx.array, expected: mx.array) -> mx.array:
    actual, expected = actual.astype(mx.float32), expected.astype(mx.float32)
    return (actual - expected).std() / mx.maximum(expected.std(), 1e-20)


def _logged(model: Model, abilities: Abilities) -> Abilities:
    if abilities.drawbacks:
        is_slight = abilities.batches and abilities.rollback == "token"
        level = logging.INFO if is_slight else logging.WARNING
        log.log(level, "With %s, %s.", model.checkpoint.name, "; ".join(abilities.drawbacks))
    return abilities
