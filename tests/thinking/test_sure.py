"""A thought ends when the model is sure, and trial answers leave no trace."""

import mlx.core as mx
import pytest

from mlxserve.runner.batch.batch import Batch
from support import drafter_toys, vision_toys
from support.apis import APIS
from support.harness import (
    ANSWER,
    KINDS,
    QUESTION,
    TOOLS,
    assert_matches_mlx_lm,
    assert_same_scores,
    filler,
    user,
)

SURE = {"stop_thinking_when_sure": True}
LONG = {"thinking_budget": 400, "top_logprobs": 5}


def assert_no_trace(server, messages=QUESTION, **fields):
    plain, tried = (server.chat(messages, **LONG | fields | more) for more in ({}, SURE))
    assert (tried.message, tried["thinking"]) == (plain.message, plain["thinking"])
    assert tried["usage"]["completion_tokens"] == plain["usage"]["completion_tokens"]
    assert_same_scores(tried, plain)
    assert 0 < tried["timings"]["trial_tokens"] <= 0.15 * tried.reasoning_tokens
    return plain, tried


@pytest.mark.parametrize("arch", KINDS)
def test_it_ends_as_the_models_own_thoughts_do_and_the_next_turn_is_an_exact_hit(shared, small_toy, arch):
    folder = small_toy(arch, "sure")
    server = shared(folder, prewarm=False)
    whole, reply = server.chat(**LONG), server.chat(**LONG, **SURE)
    assert (whole.ended_by, reply.ended_by, reply.content) == ("budget", "sure", ANSWER)
    assert whole.reasoning.startswith(reply.reasoning) and reply.reasoning.endswith("!")
    assert "trial_tokens" not in whole["timings"]
    following = assert_matches_mlx_lm(server, folder, [*QUESTION, reply.message, *QUESTION])
    assert following.cached >= reply.total_tokens - 1


@pytest.mark.parametrize(
    ("arch", "settings"),
    [
        ("plain", {"speculate": "lookup", "kv_bits": 8}),
        ("hybrid", {"speculate": "lookup"}),
        ("sliding", {"speculate": "off"}),
        ("moe", {"stream_experts": True}),
    ],
)
def test_trials_that_settle_nothing_change_nothing(serve, small_toy, arch, settings):
    assert_no_trace(serve(small_toy(arch, "rambling"), **settings))


def test_a_seeded_thought_is_the_same_with_trials(shared, small_toy):
    sampling = {"temperature": 7, "seed": 1, "top_k": 3, "frequency_penalty": 0.1}
    plain, _ = assert_no_trace(server := shared(small_toy("plain", "rambling")), **sampling)
    assert plain.reasoning != server.chat(**LONG).reasoning


def test_no_trial_reaches_a_drafter(serve, tmp_path, caplog):
    target = drafter_toys.build_qwen3_5(tmp_path / "target", "inline", "rambling")
    server = serve(target, speculate="model", draft_tokens=3)
    _, tried = assert_no_trace(server, thinking_budget=300)
    assert tried["timings"]["draft_n_accepted"] > 0.7 * 300 and "Drafting failed" not in caplog.text


def test_a_trial_after_a_picture(serve, seer):
    assert_no_trace(serve(seer("rambling")), [vision_toys.user(vision_toys.picture(1))], thinking_budget=250)


@pytest.mark.parametrize("arch", KINDS)
def test_in_a_batch_each_reply_is_what_it_is_alone(shared, small_toy, arch):
    server = shared(small_toy(arch, "sure"), prewarm=False)

    def ask(number):
        fields = LONG | {"stop_thinking_when_sure": number > 0, "thinking_opening_message": "a" * 3 * number}
        return server.chat([user(filler(20 + 40 * number))], **fields)

    for together, alone in zip(server.at_once(ask, 3), map(ask, range(3)), strict=True):
        assert together["thinking"] == alone["thinking"]
        assert_same_scores(together, alone)


@pytest.mark.parametrize("api", APIS)
def test_every_api_has_the_switch(shared, small_toy, api):
    server = shared(small_toy("plain", "sure"), prewarm=False)
    turn = api(server).ask(QUESTION, stream=True, thinking_budget=400, **SURE)
    assert turn.report["ended_by"] == "sure"


def test_whichever_limit_comes_first_wins_and_tools_keep_the_whole_thought(serve, small_toy, cli):
    server = serve(small_toy("plain", "sure"), thinking_budget=300, presets={"quick": {"settings": SURE}})
    asked = [{}, {"thinking_budget": 100}, {"stop_thinking_when_sure": False}, {"tools": TOOLS}]
    replies = [server.chat(model="quick", **fields) for fields in asked]
    assert [reply.ended_by for reply in replies] == ["sure", "budget", "budget", "budget"]
    paced = server.chat(model="quick", pace_thinking=True)
    assert paced.ended_by == "sure" and "Time is up" not in paced.reasoning
    chat = cli("chat", "--port", server.url.rpartition(":")[2], typed="Hi\n/sure on\nHi\n").stdout
    assert chat.index("ended by budget") < chat.index("ended by sure")


@pytest.mark.parametrize("arch", ["hybrid", "sliding"])
@pytest.mark.parametrize("counts", [[4], [1, 1]])
def test_a_rollback_that_cannot_be_exact_raises(shared, small_toy, arch, counts):
    model = shared(small_toy(arch, "sure"), prewarm=False).runner.model
    batch = Batch([model.new_state()], [0], [1], 1)
    for _ in range(4):
        batch.forward(model.forward, mx.array([[5]]), [1])
    with pytest.raises(ValueError, match="only the last pass"):
        for count in counts:
            batch.rollback([count])
