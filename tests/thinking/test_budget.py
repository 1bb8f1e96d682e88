"""The budget's rules, over HTTP."""

import re

import pytest

from support import toys
from support.harness import ANSWER, QUESTION, deltas, filler, first_thoughts, user

WRAP_UP = "Time is up, so I answer now."


@pytest.mark.parametrize("arch", toys.ARCHS)
def test_every_budget_is_exact(shared, small_toy, arch):
    server = shared(small_toy(arch))
    for budget in [0, 1, 6, 11, *range(16, 27), 64]:
        reply = server.chat(thinking_budget=budget)
        assert (reply.reasoning, reply.reasoning_tokens) == first_thoughts(budget)
        assert (reply.content, reply.finish_reason) == (ANSWER, "stop")
        assert reply["thinking"] == {"budget": budget, "tokens": reply.reasoning_tokens, "ended_by": "budget"}


def test_the_flag_is_a_default_and_a_ceiling_for_automatic_numbers(serve, small_toy):
    server = serve(small_toy(), thinking_budget=40, max_thinking_budget=80)
    for fields, expected in [
        ({}, 40),
        ({"thinking_budget": 60}, 60),
        ({"thinking_budget": 100}, 80),
        ({"thinking_budget_tokens": -1}, 40),
        ({"reasoning_effort": "high"}, 40),
        ({"reasoning_effort": "xhigh"}, 40),
        ({"reasoning": {"max_tokens": 9000}}, 40),
    ]:
        assert server.chat(**fields).reasoning_tokens == expected
    assert server.post(max_tokens=30).json()["error"]["code"] == "invalid_thinking_budget"
    assert server.chat(max_tokens=30, reasoning_effort="low").content == ANSWER
    assert server.chat(max_tokens=30, enable_thinking=False)["thinking"]["budget"] is None


def test_other_spellings(shared_thinker):
    for name in (
        "thinking_token_budget",
        "reasoning_budget_tokens",
        "reasoning_budget",
        "reasoning_max_tokens",
    ):
        assert shared_thinker.chat(**{name: 7}).reasoning_tokens == 7
    assert shared_thinker.chat(thinking={"type": "enabled", "budget_tokens": 7}).reasoning_tokens == 7
    assert shared_thinker.chat(chat_template_kwargs={"thinking_budget": 7}).reasoning_tokens == 7
    for off in (
        {"reasoning_effort": "none"},
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"enabled": False}},
    ):
        assert shared_thinker.chat(**off).message == {"role": "assistant", "content": ANSWER}
    for bad in (-1, 1.5, "7", True, 2**31):
        assert shared_thinker.post(thinking_budget=bad).json()["error"]["code"] == "invalid_thinking_budget"


@pytest.mark.parametrize("template", ["keeps", "unopened"])
def test_the_refusal_names_the_least_limit_that_gives_an_answer(shared, small_toy, template):
    server = shared(small_toy("plain", "thinker", template))
    fields = {"thinking_budget": 17, "reasoning_budget_message": WRAP_UP}
    needed = int(re.search(r"max_tokens >= (\d+)", server.post(max_tokens=5, **fields).text)[1])
    assert server.post(max_tokens=needed - 1, stream=True, **fields).status_code == 400
    reply = server.chat(max_tokens=needed, **fields)
    assert reply.content.startswith("The") and reply.reasoning.endswith(f"\n{WRAP_UP}")


def test_the_reserve_rule(shared_runaway):
    reply = shared_runaway.chat(max_tokens=200)
    assert (reply.reasoning_tokens, reply.ended_by, reply.content) == (95, "reserve", ANSWER)
    for limit in range(1, 16):
        assert shared_runaway.chat(max_tokens=limit).content.startswith("The")


def test_a_budget_is_lowered_to_fit_on_request_and_to_fit_the_context_always(serve, small_toy):
    reply = serve(small_toy(), fit_thinking_budget=True).chat(thinking_budget=64, max_tokens=40)
    assert (reply.reasoning_tokens, reply.ended_by) == (15, "reserve")
    reply = serve(small_toy(max_position_embeddings=200)).chat(
        [user(filler(140))], thinking_budget=64, max_tokens=999
    )
    assert (reply.content, reply.ended_by) == (ANSWER, "reserve")


def test_thinking_that_the_limit_cut_off_stays_reasoning_and_is_logged(serve, small_toy, caplog):
    reply = serve(small_toy(), reply_reserve=0).chat(max_tokens=10)
    assert (reply.reasoning, reply.content, reply.ended_by) == (first_thoughts(10)[0], "", None)
    assert "no answer (finish reason: length)" in caplog.text


def test_a_stream_is_the_whole_reply_token_by_token(shared_thinker):
    chunks = list(shared_thinker.stream(thinking_budget=10))
    assert "".join(thoughts := deltas(chunks, "reasoning_content")) == first_thoughts(10)[0]
    assert len(thoughts) == 10 and deltas(chunks, "content") == [piece.decode() for piece in toys.ANSWER]
    assert chunks[-2]["thinking"] == {"budget": 10, "tokens": 10, "ended_by": "budget"}


def test_stops_apply_to_the_answer_only(shared_thinker):
    reply = shared_thinker.chat(thinking_budget=30, stop=["bale", "rty tw"])
    assert (reply.reasoning_tokens, reply.content) == (30, "The answer is fo")


def test_a_final_assistant_message_is_continued(shared_thinker):
    reply = shared_thinker.chat(
        [*QUESTION, {"role": "assistant", "content": "The answer"}], thinking_budget=64, max_tokens=9
    )
    assert reply.message == {"role": "assistant", "content": " is forty two exactly"}


def test_a_text_completion_is_verbatim_and_capped(shared_thinker):
    body = {"prompt": "<think>\n", "temperature": 0, "thinking_budget": 3, "logprobs": 2, "stop": "bala"}
    [choice] = shared_thinker.http.post("/v1/completions", json=body).json()["choices"]
    assert choice["text"] == f"{first_thoughts(3)[0]}\n</think>\n\n{ANSWER}"
    assert "".join(choice["logprobs"]["tokens"]) == choice["text"]
    resumed = shared_thinker.http.post("/v1/completions", json=body | {"prompt": "<think>\nOkay"}).json()
    assert resumed["thinking"] == {"budget": 3, "tokens": 3, "ended_by": "budget"}


def test_a_block_that_the_client_closed_stays_closed(shared_thinker):
    reply = shared_thinker.chat([*QUESTION, {"role": "assistant", "content": "<think>\n\n</think>\n\n"}])
    assert reply.message == {"role": "assistant", "content": ANSWER}
