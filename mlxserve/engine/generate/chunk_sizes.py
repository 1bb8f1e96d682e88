"""How wide a prompt's next chunk is, from the times of the model's earlier ones.

A pass has a fixed cost and a cost for each token, and both can grow with the context. The fixed cost is small
on most models. It is large for a mixture of experts, which reads nearly all of them in any chunk, and for
latent attention, which expands its whole cache. There a narrower chunk is hardly any quicker.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from mlxserve.engine.sizes import EXPANDING_WIDTH, ModelSizes

CHUNK_SECONDS = 0.8
"""How long a chunk should take. A request that arrives must wait for the chunk that is running."""
MIN_CHUNK = 64
"""Below this, most of a pass goes into reading the weights."""
CAUTIOUS_CHUNK = 256
"""The largest chunk while other replies are being decoded (the "streams"). It also bounds a prompt's first
chunk, whose speed is not yet known: a token's cost grows with the context before it.
"""
_MAX_SLOWDOWN = 1.05
"""Narrow chunks may make a prompt take this many times as long as the widest would."""
_SMALL_FIXED_COST = 40
"""In tokens' worth. Reading the weights costs any model less, and is no reason to keep a new chat waiting."""

_MIN_SAMPLES, _MAX_SAMPLES = 3, 64
_SHORTEST_CONTEXT_FOR_EXPERIMENTS = 1024


class TimedPass(NamedTuple):
    width: int
    context: int
    """The longest context in it, afterwards."""
    seconds: float


class ChunkSizes:
    def __init__(self, max_chunk: int) -> None:
        self._max_chunk = max_chunk
        self._samples: deque[TimedPass] = deque(maxlen=_MAX_SAMPLES)

    def learn_from(self, timed: TimedPass) -> None:
        self._samples.append(timed)

    def after(self, last: TimedPass) -> int:
        """The width that takes `CHUNK_SECONDS`, unless so narrow a chunk would waste time.

        It is a power of two, so that noise seldom changes it.
        """
        fixed = self._fixed_share(last) * last.seconds
        per_token = max(last.seconds - fixed, 1e-9) / last.width
        width = 1 << (max(int((CHUNK_SECONDS - fixed) / per_token), MIN_CHUNK).bit_length() - 1)
        if fixed < _SMALL_FIXED_COST * per_token:
            return width
        # A fixed cost that does not dominate may be noise, so chunks widen step by step.
        widest = self._max_chunk if fixed > last.seconds / 2 else 2 * last.width
        slowest_allowed = _MAX_SLOWDOWN * (per_token + fixed / self._max_chunk)
        while width < widest and per_token + fixed / width > slowest_allowed:
            width *= 2
        return width

    def experiment(self, context: int, sizes: ModelSizes) -> int | None:
        """A width to try, since only passes of different widths show what is fixed at such a context."""
        widths = (
            (4 * EXPANDING_WIDTH, EXPANDING_WIDTH) if sizes.expansion_bytes else (2 * MIN_CHUNK, MIN_CHUNK)
        )
        nearby = (each.width for each in self._samples if context / 2 <= each.context <= 2 * context)
        tried = {width for width in nearby if width >= min(widths)}
        if len(tried) > 1 or context < _SHORTEST_CONTEXT_FOR_EXPERIMENTS:
            return None
        return next(width for width in widths if width not in tried)

    def _fixed_share(self, timed: TimedPass) -> float:
        """The share of a pass's time that does not depend on its width."""
        if len(self._samples) < _MIN_SAMPLES or len({each.width for each in self._samples}) < 2:
            return 0.0
        # Each row is divided by its time, so that the fit makes the relative errors small.
        rows = np.array([_terms(each) / max(each.seconds, 1e-9) for each in self._samples])
        costs = _terms(timed) * _nonnegative_fit(rows)
        return float(costs[2:].sum() / costs.sum())


def _terms(timed: TimedPass) -> np.ndarray:
    """What a pass's time is made of. The last two terms are the fixed cost."""
    return np.array([timed.width, timed.width * timed.context, 1, timed.context], float)


def _nonnegative_fit(rows: np.ndarray) -> np.ndarray:
    """A factor for each term, with which each row sums to about one.

    The last term is left out while there are too few rows to tell it from noise.
    """
    scales = rows.max(axis=0)
    used = np.arange(len(scales)) < max(_MIN_SAMPLES, len(rows) - 2)
    while True:
        factors = np.linalg.lstsq(rows * used / scales, np.ones(len(rows)))[0] * used
        if factors.min() >= 0:
            return np.asarray(factors / scales)
        used[factors.argmin()] = False
