"""A model that sees gives mlx-vlm's log-probabilities, whatever else is going on."""

import json
import shutil

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models.qwen3_5 import TextModelArgs

from mlxserve.runner.drafters.mtp import _Head
from mlxserve.runner.vision.qwen import Qwen
from support.harness import ANSWER, TOOLS, filler, prewarmed, until
from support.vision_toys import picture, user
from support.vision_toys.qwen import assert_is_reference, assert_matches_mlx_vlm

TWO = [user("Compare ", picture(1), " with ", picture(2, (128, 256), "JPEG"))]


@pytest.fixture
def encodings(monkeypatch):
    """One entry for each pass of the tower."""
    calls, features = [], Qwen.features
    monkeypatch.setattr(Qwen, "features", lambda *given: calls.append(1) or features(*given))
    return calls


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ({}, {"prefill_size": 7}),
        ({"layout": "hf"}, {}),
        ({"experts": True}, {"stream_experts": True}),
        ({}, {"cache_size": 0, "prefill_size": 1}),
    ],
)
def test_pictures_give_the_reference_probabilities(serve, seer, recipe, settings):
    assert_matches_mlx_vlm(serve(seer(**recipe), **settings), seer(**recipe), TWO)


def test_a_quantised_cache_and_half_precision_stay_close(serve, seer):
    assert_matches_mlx_vlm(serve(seer(), kv_bits=8, dtype="float16"), seer(), TWO, tolerance=0.15)


def test_another_picture_of_the_same_size_is_never_a_hit(shared, seer):
    system = {"role": "system", "content": filler(100)}
    for seeds in [(1, 2), (2, 1), (1, 3)]:
        assert_matches_mlx_vlm(shared(seer()), seer(), [system, user(*map(picture, seeds), "Which?")])


def test_requests_that_arrive_together_share_only_what_is_the_same(shared, seer):
    server = shared(seer())
    asked = [[user(filler(40, "Together"), *map(picture, seeds))] for seeds in [(), (4,), (5,), (5, 6, 7)]]
    replies = server.at_once(
        lambda n: server.chat(asked[n], enable_thinking=False, top_logprobs=5), len(asked)
    )
    for reply, messages in zip(replies, asked, strict=True):
        assert_is_reference(reply, seer(), messages)


def test_the_next_turn_is_an_exact_hit_and_needs_no_tower_even_after_a_restart(serve, seer, encodings):
    opening = [user(filler(600), picture(4), "What is it?")]
    first = (server := serve(seer())).chat(opening, thinking_budget=9, pace_thinking=True)
    server.stop()
    assert (first.content, len(encodings)) == (ANSWER, 1) and first.reasoning_tokens > 0
    second = assert_matches_mlx_vlm(serve(seer()), seer(), [*opening, first.message, user("And now?")])
    assert second.cached >= first.total_tokens - 1 and len(encodings) == 1


def test_a_picture_is_encoded_once_though_it_recurs_or_what_is_before_it_changes(serve, seer, encodings):
    server = serve(seer())
    for words in ("One", "Two"):
        assert_matches_mlx_vlm(server, seer(), [user(words, picture(1), " and again ", picture(1))])
    assert len(encodings) == 1


def test_prewarming_prepares_the_next_turn(serve, seer, encodings):
    folder = seer("thinker", "drops")
    opening = [user(picture(1), "What is it?")]
    first = (server := serve(folder)).chat(opening, thinking_budget=9)
    following = [*opening, {"role": "assistant", "content": ANSWER}, user("Sure?")]
    until(lambda: prewarmed(server))
    assert assert_matches_mlx_vlm(server, folder, following).cached > first.prompt_tokens
    assert len(encodings) == 1


@pytest.mark.parametrize("mode", ["lookup", "model"])
def test_drafts_change_nothing(serve, seer, mode):
    settings = {"speculate": mode, "draft_model": str(seer(layout="text")) if mode == "model" else None}
    messages = [user(picture(1), f"Say:\n\n{ANSWER}. {ANSWER}", picture(2))]
    reply = assert_matches_mlx_vlm(serve(seer(), **settings), seer(), messages)
    assert reply["timings"]["draft_n_accepted"] > 0


def test_a_models_own_head_changes_nothing(serve, seer, tmp_path):
    """Its weights are random, so each of its drafts is fed at a picture's distance and then taken back."""
    folder = shutil.copytree(seer(), tmp_path / "headed")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["mtp_num_hidden_layers"] = 1
    (folder / "config.json").write_text(json.dumps(config))
    head = _Head(TextModelArgs.from_dict(config["text_config"]))
    mx.save_safetensors(str(folder / "mtp.safetensors"), dict(tree_flatten({"mtp": head.parameters()})))
    server = serve(folder, speculate="model", prefill_size=16)
    first = assert_matches_mlx_vlm(server, seer(), TWO)
    second = assert_matches_mlx_vlm(server, seer(), [*TWO, first.message, user(picture(3))])
    assert first["timings"]["draft_n"] > 0 and second.cached >= first.prompt_tokens - 8


def test_budgets_tools_schemas_and_penalties_hold(serve, seer):
    server, asked = serve(seer("caller")), [user(picture(1), "Where is this?")]
    called = server.chat(asked, tools=TOOLS, thinking_budget=5, repetition_penalty=1.05)
    assert (called.reasoning_tokens, called.calls) == (5, [("get_weather", {"city": "Paris"})])
    result = user("Here: ", picture(2)) | {
        "role": "tool",
        "tool_call_id": called.message["tool_calls"][0]["id"],
    }
    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": ["sunny"]}}}
    reply = server.chat(
        [*asked, called.message, result], tools=TOOLS, thinking_budget=2, response_format=schema
    )
    assert reply.cached >= called.total_tokens - 1 and reply.prompt_tokens > called.total_tokens + 26


def test_positions_follow_a_lengthened_context(serve, seer, tmp_path):
    folder = shutil.copytree(seer(), tmp_path / "yarn")
    config = json.loads((folder / "config.json").read_text())
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    config["text_config"]["rope_parameters"] |= yarn
    (folder / "config.json").write_text(json.dumps(config))
    assert_matches_mlx_vlm(serve(folder), folder, TWO)
