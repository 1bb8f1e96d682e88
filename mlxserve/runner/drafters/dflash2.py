"""What DFlash 2 adds, so that the tokens of a block agree with each other."""

from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn

from mlxserve.core.request import Json
from mlxserve.runner.sampling import top_k


class Convolution(nn.Module):  # type: ignore[misc]
    """Mixes each position with those just before it, on the way into a sublayer and on the way out."""

    def __init__(self, config: Json) -> None:
        super().__init__()
        size, length = config["hidden_size"], config["conv_kernel_size"]
        self._group_size: int = config["conv_group_size"]
        self.base_kernel = mx.zeros((2, length, size))
        self.kernel_projection = nn.Linear(size, 2 * length * (size // self._group_size), bias=False)

    def around(self, sublayer: Callable[[mx.array], mx.array], inputs: mx.array) -> mx.array:
        by_group = mx.unflatten(self.kernel_projection(inputs), -1, (*self.base_kernel.shape[:2], -1))
        kernels = self.base_kernel + mx.repeat(by_group, self._group_size, axis=-1)
        return _convolve(sublayer(_convolve(inputs, kernels[:, :, 0])), kernels[:, :, 1])


def _convolve(block: mx.array, kernels: mx.array) -> mx.array:
    """Each position has a kernel of its own, whose nth weight is for the position n places back."""
    _, width, length, _ = kernels.shape
    earlier = [mx.pad(block, [(0, 0), (back, 0), (0, 0)])[:, :width] for back in range(length)]
    return (kernels * mx.stack(earlier, axis=2)).sum(axis=2)


class CandidateSelector(nn.Module):  # type: ignore[misc]
    """Scores each position's likeliest tokens again, given the token that was chosen before it."""

    def __init__(self, config: Json) -> None:
        super().__init__()
        rank = config["selector_rank"]
        self._count: int = config["selector_top_k"]
        self._multiplier: float = config["output_multiplier"]
        self._cap: float | None = config.get("final_logit_softcapping")
        self.hidden_projection = nn.Linear(config["hidden_size"], rank, bias=False)
        self.predecessor_codebook = nn.Embedding(config["vocab_size"], rank)
        self.successor_codebook = nn.Embedding(config["vocab_size"], rank)

    def choose(self, last_tokens: mx.array, hidden: mx.array, logits: mx.array) -> mx.array:
        rows, depth, _ = hidden.shape
        best = top_k(logits.reshape(rows * depth, -1), self._count)
        candidates, scores = (part.reshape(rows, depth, -1) for part in best)
        scores = scores * self._multiplier
        if self._cap:
            scores = mx.tanh(scores / self._cap) * self._cap
        successors = self.successor_codebook(candidates) * self.hidden_projection(hidden)[:, :, None]
        chosen = [last_tokens[:, None]]
        for at in range(depth):
            affinity = (successors[:, at] * self.predecessor_codebook(chosen[-1])).sum(axis=-1)
            winner = mx.argmax(scores[:, at] + affinity, axis=-1, keepdims=True)
            chosen.append(mx.take_along_axis(candidates[:, at], winner, axis=-1))
        return mx.concatenate(chosen[1:], axis=1)
