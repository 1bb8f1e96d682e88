"""The sampler against mlx-lm's filters, which sort the whole vocabulary."""

import io
import re

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.sample_utils import apply_min_p, apply_top_k, apply_top_p

from mlxserve.core.request import Sampling
from mlxserve.runner.sampling import Sampler, score

SIZE = 20_011


def logits_for(rows, seed=0):
    return 3 * mx.random.normal((rows, SIZE), key=mx.random.key(seed))


def plain_draw(logits, sampling, position):
    logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    logprobs = apply_top_p(logprobs, sampling.top_p) if sampling.top_p else logprobs
    logprobs = apply_min_p(logprobs, sampling.min_p) if sampling.min_p else logprobs
    logprobs = apply_top_k(logprobs, sampling.top_k) if sampling.top_k else logprobs
    key = mx.random.key((sampling.seed * 0x9E3779B97F4A7C15 + position) % 2**64)
    return mx.random.categorical(logprobs / sampling.temperature, key=key).item()


@pytest.mark.parametrize(
    "filters",
    [
        {"top_k": 20},
        {"top_k": 20, "top_p": 0.95},
        {"top_k": 20, "top_p": 0.3},
        {"top_k": 500, "top_p": 0.8, "min_p": 0.02},
        {"top_p": 0.5},
        {"min_p": 0.1},
    ],
    ids=str,
)
def test_a_seed_draws_the_tokens_that_the_plain_filters_would(filters):
    sampling, logits = Sampling(temperature=1.5, seed=5, **filters), logits_for(20)
    drawn = Sampler(sampling, 3).sample(logits, [1, 2, 3], mx.zeros(19, mx.uint32), None).tolist()
    assert drawn == [plain_draw(logits[row : row + 1], sampling, row) for row in range(20)]
    assert drawn != logits.argmax(-1).tolist()


def test_a_mask_that_leaves_fewer_than_the_top_k_is_obeyed():
    allowed = np.isin(np.arange(SIZE), [3, SIZE - 1])
    sampler = Sampler(Sampling(temperature=99, top_k=20, top_p=0.99999, seed=1), 0)
    assert set(sampler.sample(logits_for(40), [], None, mx.array(allowed)).tolist()) == {3, SIZE - 1}


def test_with_top_k_the_whole_vocabulary_is_never_sorted(monkeypatch):
    sizes = []
    for name in ("sort", "argsort", "argpartition"):
        real = getattr(mx, name)
        monkeypatch.setattr(
            mx, name, lambda a, *more, real=real, **how: sizes.append(a.size) or real(a, *more, **how)
        )
    token = Sampler(Sampling(temperature=0.6, top_k=20, top_p=0.95, seed=1), 0).sample(
        logits_for(1), [], None, None
    )
    mx.export_to_dot(graph := io.StringIO(), token)
    assert len(re.findall(r'"(?:Arg)?(?:Sort|Partition)"', graph.getvalue())) == len(sizes)
    assert 0 < max(sizes) < SIZE / 10


def test_penalties_see_a_draft_as_they_would_the_reply():
    sampling = Sampling(temperature=0, repetition_penalty=1.5, presence_penalty=2, frequency_penalty=2)
    logits, history = mx.repeat(logits_for(1), 6, axis=0), [7, 8]
    for _ in range(6):
        history += Sampler(sampling, 2).sample(logits[:1], history, None, None).tolist()
    at_once = Sampler(sampling, 2).sample(logits, history[:2], mx.array(history[2:-1], mx.uint32), None)
    assert at_once.tolist() == history[2:] and len(set(history[2:])) == 6


def test_alternatives_are_the_likeliest_in_order():
    logits = logits_for(2)
    tokens, logprobs = score(logits, mx.array([4, 9], mx.uint32), 5)
    assert tokens[:, 1:].tolist() == mx.argsort(-logits)[:, :5].tolist() and tokens[:, 0].tolist() == [4, 9]
    assert mx.allclose(mx.exp(logprobs), mx.take_along_axis(mx.softmax(logits, -1), tokens, -1), atol=1e-5)
