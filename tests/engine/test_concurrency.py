"""Batching, speculation and a quantised cache change the speed, and nothing else."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlxserve.errors import MlxserveError
from mlxserve.output.grammar.matcher import Matcher
from support import toys
from support.harness import (
    ANSWER,
    KINDS,
    TOLERANCE,
    TOOLS,
    assert_matches_mlx_lm,
    filler,
    first_thoughts,
    plain_logprobs,
    plain_model,
    user,
)

WRAP_UP = "I have thought for long enough, so I answer."
# A drafter that knows these is right for a while and then wrong.
SHUFFLED = toys.REASONING[:12] + toys.REASONING[50:70] + toys.REASONING[12:50] + toys.REASONING[70:]
SHUFFLED_SCRIPT = [
    [b"<think>", b"\n", *SHUFFLED, b".\n", b"</think>", b"\n\n", *toys.ANSWER, toys.EOS.encode()]
]
LETTERS = {str(token): 100 for token in b"abc"}


def together(ask, count):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(ask, range(count)))


@pytest.mark.parametrize("arch", [*KINDS, "hybrid_moe"])
def test_requests_that_join_and_leave_match_one_plain_pass(serve, toy, arch, passes):
    settings = {"stream_experts": "moe" in arch, "prewarm": False}
    server, (model, tokenizer) = serve(toy(arch), max_concurrency=6, **settings), plain_model(toy(arch))

    def ask(number):
        messages = [user(filler(1 + 13 * number, str(number)))]
        wrap_up = WRAP_UP * (number % 2)
        reply = server.chat(
            messages, thinking_budget=3 * number, reasoning_budget_message=wrap_up, top_logprobs=5
        )
        return messages, reply, server.score([*messages, reply.message, user("Why?")])

    results = server.at_once(ask, 10)
    assert max(rows for rows, _ in passes) == 6
    for number, (messages, reply, later) in enumerate(results):
        thought, length = first_thoughts(3 * number, strip=False)
        assert (reply.reasoning_tokens, reply.content, later.cached) == (
            length,
            ANSWER,
            reply.total_tokens - 1,
        )
        tail = f"\n{WRAP_UP}" * (number % 2) + "\n</think>"
        tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        for text in (thought, tail, "\n\n"):
            tokens += tokenizer.encode(text, add_special_tokens=False)
        assert reply.top_logprobs == pytest.approx(
            plain_logprobs(model, tokenizer, tokens, ANSWER), abs=TOLERANCE
        )
        tokens += tokenizer.encode(f"{ANSWER}{toys.EOS}\n", add_special_tokens=False)
        tokens += tokenizer.apply_chat_template(
            [user("Why?")], add_generation_prompt=True, enable_thinking=False
        )
        expected = plain_logprobs(model, tokenizer, tokens, later.content)
        assert later.top_logprobs == pytest.approx(expected, abs=TOLERANCE)


def test_a_seed_gives_the_same_text_alone_in_company_and_with_drafts(serve, toy):
    def sample(server, seed):
        fields = {
            "enable_thinking": False,
            "temperature": 20,
            "logit_bias": LETTERS,
            "top_k": 3,
            "max_tokens": 60,
        }
        return server.chat(seed=seed, frequency_penalty=0.1, **fields)

    server = serve(toy("hybrid"), speculate="off")
    alone = sample(server, 0).content
    company = [reply.content for reply in together(lambda seed: sample(server, seed), 4)]
    drafted = sample(serve(toy("hybrid"), speculate="lookup"), 0)
    assert company[0] == alone == drafted.content and len(set(company)) == 4
    assert drafted["timings"]["draft_n"] > drafted["timings"]["draft_n_accepted"] > 0


def test_a_long_prefill_does_not_stop_a_stream(runaway, passes):
    stream, _ = runaway.start_thinking(logit_bias={"0": 1})
    runaway.score([user(filler(1500))])
    stream.close()
    chunks = [index for index, shape in enumerate(passes) if shape[1] > 60]
    assert len(chunks) >= 5 and all(passes[index][1] <= 256 and index + 1 not in chunks for index in chunks)


@pytest.mark.parametrize("arch", KINDS)
def test_requests_that_arrive_together_prefill_what_they_share_once(serve, toy, arch):
    server = serve(toy(arch), prefill_size=64, prewarm=False)
    replies = server.at_once(lambda number: server.score([user(f"{filler(1000)} {number}")]), 3)
    assert sorted(reply.cached > 990 for reply in replies) == [False, True, True]
    assert_matches_mlx_lm(server, toy(arch), [user(f"{filler(1000)} 1")])


def test_a_forced_tail_is_one_pass(serve, toy, passes):
    server = serve(toy(), speculate="off", prewarm=False)
    passes.clear()
    reply = server.chat(thinking_budget=5, reasoning_budget_message=WRAP_UP * 5)
    tail = reply["usage"]["completion_tokens"] - 5 - len(toys.ANSWER) - 2
    assert [width for _, width in passes if width > 1][1:] == [tail]


@pytest.mark.parametrize("arch", KINDS)
@pytest.mark.parametrize("drafter", ["lookup", *KINDS])
def test_speculation_is_exact_at_every_offset(serve, toy, arch, drafter):
    settings = (
        {"speculate": "lookup"}
        if drafter == "lookup"
        else {"draft_model": str(toy(drafter, SHUFFLED_SCRIPT))}
    )
    server, messages = serve(toy(arch), **settings), [user(b"".join(SHUFFLED).decode())]
    rejected = 0  # over all replies, since the depths are measured, and may happen to suit one
    for budget in [*range(5, 16, 1 if drafter in ("lookup", arch) else 5), 500]:
        reply = server.chat(messages, thinking_budget=budget)
        rejected += reply["timings"]["draft_n"] - reply["timings"]["draft_n_accepted"]
        assert reply.content == ANSWER
        assert budget == 500 or (reply.reasoning, reply.reasoning_tokens) == first_thoughts(budget)
    assert rejected > 0 and reply["timings"]["draft_n_accepted"] > 40
    later = assert_matches_mlx_lm(server, toy(arch), [*messages, reply.message, user("Why?")])
    assert later.cached == reply.total_tokens - 1


def test_each_request_of_a_batch_has_its_own_context_in_the_draft_model(serve, toy, passes):
    server = serve(toy("hybrid"), draft_model=str(toy("sliding", SHUFFLED_SCRIPT)), prewarm=False)
    openings, budgets = [[user(filler(length))] for length in (5, 30, 90)], (30, 45, 14)
    replies = server.at_once(lambda number: server.chat(openings[number], thinking_budget=budgets[number]), 3)
    assert any(rows == 3 and width > 4 for rows, width in passes)
    for opening, budget, reply in zip(openings, budgets, replies, strict=True):
        assert (reply.reasoning, reply.content) == (first_thoughts(budget)[0], ANSWER)
        assert reply["timings"]["draft_n"] > reply["timings"]["draft_n_accepted"] > budget / 2
        assert_matches_mlx_lm(server, toy("hybrid"), [*opening, reply.message, user("Why?")])


def test_an_answer_under_a_schema_is_drafted_too(serve, toy):
    text = "".join(chr(ord("A") + number**2 % 23) + str(number) for number in range(20))
    schema = {"type": "json_schema", "schema": {"const": text}}
    messages = [user(f"{text[:30]}-{text[30:]}")]  # the draft goes wrong at the hyphen
    reply = serve(toy("hybrid"), speculate="lookup").chat(messages, response_format=schema, thinking_budget=0)
    assert reply.content == f'"{text}"' and reply["timings"]["draft_n_accepted"] > 25


def test_a_slow_grammar_holds_up_no_other_reply(thinker, monkeypatch):
    is_stuck, released, advance = threading.Event(), threading.Event(), Matcher.advance
    monkeypatch.setattr(
        Matcher, "advance", lambda *given: is_stuck.set() or (released.wait(60) and advance(*given))
    )
    with ThreadPoolExecutor(1) as pool:
        schema = {"type": "json_schema", "schema": {"const": "late"}}
        slow = pool.submit(thinker.chat, response_format=schema, thinking_budget=0)
        assert is_stuck.wait(60)
        assert thinker.chat(thinking_budget=3).content == ANSWER and not slow.done()
        released.set()
    assert slow.result().content == '"late"'


def test_a_draft_model_with_another_vocabulary_is_refused(serve, toy):
    with pytest.raises(MlxserveError, match="another vocabulary"):
        serve(toy(), draft_model=str(toy(spelling={"<think>": "[THINK]"})))


@pytest.mark.parametrize("arch", KINDS)
def test_a_quantised_cache_is_smaller_batches_and_survives_a_restart(serve, toy, arch, passes):
    server, plain, opening = (
        serve(toy(arch), kv_bits=8),
        serve(toy(arch), disk_cache_size=0),
        [user(filler(600))],
    )
    assert server.runner.sizes.context.of(9999) < 0.35 * plain.runner.sizes.context.of(9999)
    first, *_ = server.at_once(lambda _: server.chat(opening, thinking_budget=9), 3)
    assert first.content == ANSWER and passes.count((3, 1)) > 5
    server.stop()
    messages = [*opening, first.message, user("Why?")]
    hit, cold = (
        serve(toy(arch), kv_bits=8).score(messages),
        serve(toy(arch), kv_bits=8, cache_size=0).score(messages),
    )
    assert hit.cached == first.total_tokens - 1 and serve(toy(arch), kv_bits=4).score(messages).cached == 0
    assert hit.top_logprobs == pytest.approx(cold.top_logprobs, abs=10 * TOLERANCE)


@pytest.mark.parametrize("arch", KINDS)
def test_a_burst_of_short_prompts_is_prefilled_together(serve, toy, arch, passes, monkeypatch):
    monkeypatch.setattr(
        "mlxserve.engine.generate.chunk_sizes.CHUNK_SECONDS", 600
    )  # however slow this machine is
    server, system = (
        serve(toy(arch), max_concurrency=8, prewarm=False),
        {"role": "system", "content": filler(60)},
    )
    server.score([system, user("Hi")])
    prompts = [[system, user(str(number) * (20 + 3 * number))] for number in range(4)]
    replies = server.at_once(lambda number: server.score(prompts[number]), 4)
    assert any(rows == 4 and width > 20 for rows, width in passes)
    cold = serve(toy(arch), cache_size=0)
    for reply, messages in zip(replies, prompts, strict=True):
        assert reply.top_logprobs == pytest.approx(cold.score(messages).top_logprobs, abs=TOLERANCE)


def test_grammars_tools_and_tiny_limits_share_a_batch(serve, toy):
    server = serve(toy("hybrid", "caller"), max_concurrency=6)
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": "yes, yes, yes, yes"}}}
    asks = [{"tools": TOOLS}, {"response_format": schema}, {"max_tokens": 1, "thinking_budget": None}] * 2
    replies = together(lambda number: server.chat(**{"thinking_budget": 40} | asks[number]), 6)
    for call, bound, tiny in (replies[:3], replies[3:]):
        assert (call.calls, bound.content) == ([("get_weather", {"city": "Paris"})], '"yes, yes, yes, yes"')
        assert tiny["usage"]["completion_tokens"] == 1
