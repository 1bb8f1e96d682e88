"""The real scheduler, on clocks that charge a pass what a Mac is reported to."""

import random
from dataclasses import replace

import pytest

from support.scheduling import Driver, request

WHOLE = 2048


def ordinary(width, context):
    """800 tokens a second, after reading the weights. Attention slows each token as the context grows."""
    return 0.02 + width * (1 / 800 + 6.3e-8 * context)


def expanding(width, context):
    """GLM-4.7-Flash: any pass expands the cache, at 30 µs for each token in it."""
    return ordinary(width, context) + 30e-6 * context


def latent(width, context):
    """The same with our patch, by which narrow passes pay by the token instead."""
    return ordinary(width, context) + 30e-6 * context * min(1, width / 128)


def mixture(width, context):
    """Chunks of 2,048 gain a fifth over chunks of 512."""
    return ordinary(width, context) + 0.18


def prefill_times(clock, length, cached=0, noise=0.0, stall=0.0, seed=0):
    driver, times, rng = Driver(), [], random.Random(seed)
    driver.model.sizes = replace(driver.model.sizes, expansion_bytes=int(clock is latent))
    asked = request("a", length + cached, 1)
    driver.paper.stored.append((list(asked.prompt[:cached]) or [0], set()))

    def cost(step):
        if not step.is_prefill:
            return 0.001
        [chunk] = step.chunks
        seconds = clock(chunk.width, len(driver.paper.states["a"])) * rng.uniform(1 - noise, 1 + noise)
        times.append(seconds + stall * (not times))
        return times[-1]

    driver.cost = cost
    driver.add(asked).finish()
    return times


def in_whole_chunks(clock, length, cached=0):
    starts = range(0, length, WHOLE)
    return sum(clock(min(WHOLE, length - at), cached + min(length, at + WHOLE)) for at in starts)


@pytest.mark.parametrize("clock", [ordinary, expanding, latent, mixture])
@pytest.mark.parametrize("length", [4096, 6000, 8192, 16384, 32768, 65536])
def test_a_lone_prompt_takes_little_longer_than_in_whole_chunks(clock, length):
    limit = 1.15 if clock is mixture and length < 6000 else 1.1  # it takes three chunks to learn
    assert sum(prefill_times(clock, length)) <= limit * in_whole_chunks(clock, length)


@pytest.mark.parametrize("clock", [expanding, latent])
@pytest.mark.parametrize("noise", [0, 0.1])
def test_a_prompt_that_resumes_deep_in_a_conversation_finds_the_fixed_cost(clock, noise):
    times = prefill_times(clock, 16384, cached=48000, noise=noise)
    assert sum(times) <= 1.1 * in_whole_chunks(clock, 16384, cached=48000)


def slow(width, context):
    return 0.1 + width / 100


@pytest.mark.parametrize("clock", [ordinary, slow])
@pytest.mark.parametrize("options", [{}, {"stall": 0.5}, {"noise": 0.03}, {"noise": 0.1}], ids=str)
def test_on_an_ordinary_model_a_chat_waits_about_a_second(clock, options):
    for seed in range(4):
        times = sorted(prefill_times(clock, 12000, seed=seed, **options))
        assert times[len(times) * 3 // 4] < 0.9 and times[-1] < (3.2 if options else 1.5)


def test_prompts_share_a_pass_only_if_each_has_the_memory_to_expand_its_context():
    driver, asked = Driver(), [request(name, 32129) for name in "ab"]
    driver.model.sizes = replace(driver.model.sizes, expansion_bytes=1000)
    driver.capacity = 50 * 10**6
    driver.paper.stored += [(list(each.prompt[:32000]), set()) for each in asked]
    driver.add(request("first", 600)).finish()  # so that chunks are no longer cautious
    assert driver.add(*asked).finish()[1] == "prefill a:128"
