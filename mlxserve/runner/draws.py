"""A step's sampled tokens: submitted together, and read from the GPU once."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from mlxserve.engine.generate.step import Draw, Drawn
from mlxserve.output.grammar.matcher import allowed_tokens
from mlxserve.runner.sampling import allowed_by, score
from mlxserve.runner.sequence_state import SequenceState
from mlxserve.thinking.trials import ALTERNATIVES


@dataclass(slots=True)
class LazyDraw:
    state: SequenceState
    tokens: mx.array
    draft: mx.array | None
    logprobs: tuple[mx.array, ...]
    is_fed: bool = False
    """Whether the same step's forward pass takes the drawn token as its input."""

    @classmethod
    def of(cls, draw: Draw, state: SequenceState) -> "LazyDraw":
        logits, draft, state.logits, state.draft = state.logits, state.draft, None, None
        assert logits is not None
        if draw.is_trial:
            tokens = mx.argmax(logits, axis=-1)
            return cls(state, tokens, None, score(logits, tokens, ALTERNATIVES))
        if 0 < len(draw.grammar_masks) < len(logits):
            logits = logits[: len(draw.grammar_masks)]
        tokens = state.sampler.sample(logits, state.tokens, draft, _allowed(draw, logits.shape[-1]))
        alternatives = state.request.top_logprobs
        return cls(state, tokens, draft, () if alternatives is None else score(logits, tokens, alternatives))

    @property
    def arrays(self) -> list[Any]:
        return [self.tokens, self.draft, self.logprobs]

    def read(self) -> Drawn:
        drawn = Drawn(_to_list(self.tokens), [] if self.draft is None else _to_list(self.draft))
        if self.logprobs:
            rows = zip(*map(_to_list, self.logprobs), strict=True)
            drawn.logprobs = [list(zip(tokens, values, strict=True)) for tokens, values in rows]
        self.state.tokens += drawn.tokens if self.is_fed else drawn.draft
        return drawn


def _allowed(draw: Draw, size: int) -> mx.array | None:
    if draw.grammar_masks:
        return mx.array(np.stack([allowed_tokens(mask, size) for mask in draw.grammar_masks]))
    return mx.array(allowed_by(draw.mask, size)) if draw.mask else None


def _to_list(array: mx.array) -> Any:
    return array.tolist()
