"""Gemma 3 and 4 see what they see in transformers, as recorded by vision_toys/record_gemma.py."""

import json

import pytest
from safetensors.numpy import load_file, save_file

from support.vision_toys import gemma, gemma3

RECORDED = json.loads(gemma.RECORD.read_text())
NAMES = list(gemma.CONVERSATIONS)
# Sixteen tokens are fewer than a picture has, and fewer than the window.
CASES = [pytest.param(variant, {"prefill_size": 16}, id=f"{variant}-chunks") for variant in gemma3.BUILDERS]
CASES += [pytest.param(variant, {}, id=f"{variant}-whole") for variant in ("small", "large")]
prefill_sizes = pytest.mark.parametrize(("variant", "settings"), CASES)


@pytest.fixture
def folder(variant, tmp_path_factory):
    return gemma3.BUILDERS[variant](tmp_path_factory.mktemp("gemma"))


def ask(server, name):
    messages = gemma.CONVERSATIONS[name]
    return server.chat(messages, logprobs=True, top_logprobs=5, max_tokens=gemma.REPLY_TOKENS)


def assert_matches(reply, recorded):
    assert reply.prompt_tokens == recorded["prompt_tokens"]
    assert reply.top_logprobs == pytest.approx(recorded["top_logprobs"], abs=1e-3)
    assert reply.content == recorded["content"]


@prefill_sizes
def test_pictures_are_seen_as_in_transformers(serve, folder, variant, settings):
    server = serve(folder, **settings)
    for name in ("one picture", "two pictures"):
        assert_matches(ask(server, name), RECORDED[variant][name])


@prefill_sizes
def test_a_second_turn_resumes_after_the_first_picture(serve, folder, variant, settings):
    server = serve(folder, **settings)
    first = ask(server, "one picture")
    second = ask(server, "second turn")
    assert second.cached >= first.prompt_tokens - len("<model\n")  # a token for each character
    assert_matches(second, RECORDED[variant]["second turn"])


@prefill_sizes
def test_conversations_at_once_each_see_their_own_pictures(serve, folder, variant, settings):
    server = serve(folder, **settings)
    replies = server.at_once(lambda number: ask(server, NAMES[number]), len(NAMES))
    for name, reply in zip(NAMES, replies, strict=True):
        assert_matches(reply, RECORDED[variant][name])


def test_a_tower_with_large_activations_works_in_float16(serve, tmp_path):
    folder = gemma.build(tmp_path / "loud", "large")
    weights = load_file(folder / "model.safetensors")
    last_norm = max(name for name in weights if "vision_tower" in name and "post_feedforward" in name)
    weights[last_norm][:] = 15_000
    weights[next(name for name in weights if name.endswith("std_scale"))] /= 15_000
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    wide, narrow = (ask(serve(folder, dtype=dtype), "one picture") for dtype in ("float32", "float16"))
    assert narrow.top_logprobs[:5] == pytest.approx(wide.top_logprobs[:5], abs=0.1)
