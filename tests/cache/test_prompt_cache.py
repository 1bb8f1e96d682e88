"""The prompt cache in memory: nothing is computed twice, and a hit changes no result."""

import itertools
import random
import threading

import pytest

from mlxserve.engine.pool import ModelPool
from mlxserve.runner.model import Model
from support.harness import ANSWER, KINDS, TOLERANCE, assert_matches_mlx_lm, filler, prewarmed, until, user

every_kind = pytest.mark.parametrize("arch", KINDS)
SYSTEM = {"role": "system", "content": filler(150, "system")}
NEXT = user("1 2 3")
PLAIN_ANSWER = {"role": "assistant", "content": ANSWER}


def stored(server):
    until(lambda: server.is_idle)
    return server.cache.size


@every_kind
def test_a_turn_comes_back_as_an_exact_hit_wherever_it_was_cut(serve, toy, arch):
    server = serve(toy(arch), prewarm=False, max_concurrency=12)
    cuts = list(itertools.product([0, 1, 6, 11, 17, 500], ["", "Time is up."]))

    def converse(number):
        budget, wrap_up = cuts[number]
        opening = [user(f"{budget} {wrap_up}")]
        first = server.chat(opening, thinking_budget=budget, reasoning_budget_message=wrap_up)
        assert server.score([*opening, first.message, NEXT]).cached == first.total_tokens - 1

    server.at_once(converse, len(cuts))


def test_reasoning_is_recognised_in_any_form(thinker):
    first = thinker.chat([SYSTEM, NEXT], thinking_budget=6)
    inline = {"content": f"<think>{first.reasoning}</think>\n{ANSWER}"}
    for echo in ({"reasoning": first.reasoning}, {"thinking": first.reasoning}, inline):
        assert thinker.score([SYSTEM, NEXT, PLAIN_ANSWER | echo, NEXT]).cached >= first.total_tokens - 1


@every_kind
def test_an_edited_turn_is_not_mistaken_for_ours(serve, toy, arch):
    server = serve(toy(arch))
    turn = server.chat([NEXT], thinking_budget=6).message
    for edit in (
        {"reasoning_content": turn["reasoning_content"].replace(" ", "")},
        {"content": f"  {ANSWER}"},
    ):
        assert_matches_mlx_lm(server, toy(arch), [NEXT, turn | edit, NEXT])


@every_kind
@pytest.mark.parametrize("seed", range(2))
def test_random_trees_of_conversations_match_a_cold_server(serve, toy, arch, seed):
    chance = random.Random(seed)
    folder = toy(arch, "thinker", ["keeps", "drops"][seed])
    warm, cold = (
        serve(folder, cache_size="1500KB", disk_cache_size=0, prefill_size=50),
        serve(folder, cache_size=0),
    )
    conversations, hits = [[], [SYSTEM]], []

    def branch(plan):
        history, message, budget, echoes = plan
        reply = warm.chat([*history, message], thinking_budget=budget)
        turn = [*history, message, reply.message if echoes else PLAIN_ANSWER]
        return turn, warm.score([*turn, NEXT]), cold.score([*turn, NEXT])

    def random_plan():
        history = chance.choice(conversations[-4:] if chance.random() < 0.7 else conversations)
        message = user(filler(chance.randrange(1, 80), chance.choice("ab")))
        # Budgets at which the generated ids are also the tokenizer's, so that both servers see one prompt.
        return history, message, chance.choice([3, 9, 14]), chance.random() < 0.5

    for _ in range(7):
        plans = [random_plan() for _ in range(3)]
        for turn, hit, fresh in warm.at_once(lambda number, plans=plans: branch(plans[number]), 3):
            assert hit.top_logprobs == pytest.approx(fresh.top_logprobs, abs=TOLERANCE)
            assert fresh.cached == 0
            conversations.append(turn)
            hits.append(hit.cached > 0)
    assert sum(hits) >= 16 and stored(warm) <= 1.5e6


@every_kind
def test_regenerating_editing_and_new_chats_reuse_what_they_share(serve, toy, arch):
    server, opening = serve(toy(arch), prewarm=False), [SYSTEM, user(filler(100))]
    first = server.chat(opening, thinking_budget=3)
    second = server.chat([*opening, first.message, NEXT], thinking_budget=3)
    server.chat([*opening, first.message, NEXT, second.message, NEXT], thinking_budget=3)
    assert server.score(opening).cached >= first.prompt_tokens - 2
    assert server.score([*opening, first.message, user("Edited")]).cached >= first.total_tokens - 1
    assert server.score([SYSTEM, user("Another chat")]).cached >= len(SYSTEM["content"])


def test_a_branch_point_is_learned_and_logged(serve, toy, caplog):
    caplog.set_level("INFO", "mlxserve")
    server = serve(toy("hybrid"), prewarm=False)
    cached = [server.score([user(f"{filler(200)} {question}")]).cached for question in "123"]
    assert cached[1] == 0 and f"(0 cached, diverged at {cached[2]})" in caplog.text and cached[2] > 200


@every_kind
def test_a_retry_after_a_disconnect_keeps_the_finished_chunks(serve, toy, arch, monkeypatch):
    server, messages, left = serve(toy(arch), prefill_size=40), [user(filler(400))], threading.Event()
    forward, chunks = Model.forward, itertools.count()
    monkeypatch.setattr(
        Model, "forward", lambda *given: (next(chunks) < 3 or left.wait(60)) and forward(*given)
    )
    stream = server.stream(messages)
    next(stream)
    until(lambda: any(one.num_computed == 120 for one in server.scheduler.running.values()))
    stream.close()
    until(lambda: not server.daemon.core._commands.empty())
    left.set()
    assert assert_matches_mlx_lm(server, toy(arch), messages).cached in (120, 160)


@every_kind
@pytest.mark.parametrize("template", ["keeps", "drops"])
def test_prewarming_leaves_only_the_new_message(serve, toy, arch, template):
    folder = toy(arch, "thinker", template)
    server = serve(folder)
    server.chat([SYSTEM, NEXT], thinking_budget=3)
    until(lambda: prewarmed(server))
    second = assert_matches_mlx_lm(server, folder, [SYSTEM, NEXT, PLAIN_ANSWER, NEXT])
    assert second.prompt_tokens - second.cached == len("\n1 2 3") + 2 + 6  # and its end, and the suffix


@every_kind
def test_a_long_chat_holds_about_one_copy(serve, toy, arch):
    server, messages = serve(toy(arch), prewarm=False), []
    for turn in range(30):
        messages.append(user(filler(40, str(turn))))
        messages.append(server.chat(messages, thinking_budget=1).message)
    alone = serve(toy(arch), disk_cache_size=0)
    alone.score([*messages, NEXT])
    assert stored(server) < 2 * stored(alone)


@every_kind
def test_eviction_spares_the_chat(serve, toy, arch, caplog):
    caplog.set_level("INFO", "mlxserve")
    chat, other = [user(filler(400, "chat"))], [user(filler(400, "other"))]
    measured = serve(toy(arch), prewarm=False, disk_cache_size=0)
    measured.score(chat)
    server = serve(toy(arch), cache_size=int(stored(measured) * 1.05), prewarm=False, disk_cache_size=0)
    server.score(chat)
    for length in (300, 90, 90, 90):
        server.score([user(filler(length, f"{length} words for a title"))])
    server.score([user(filler(2000, "too large"))])
    assert server.score(chat).cached > 400
    assert "No room for 2" in caplog.text
    server.score(other)
    assert server.score(other).cached > 400 > server.score(chat).cached


def test_a_cache_class_that_we_do_not_know_is_copied_whole(serve, toy, monkeypatch):
    monkeypatch.setattr("mlxserve.cache.adapters.KVCache", None)
    server = serve(toy())
    first = server.chat([SYSTEM, NEXT], thinking_budget=3)
    for _ in range(2):
        later = assert_matches_mlx_lm(server, toy(), [SYSTEM, NEXT, first.message, NEXT])
        assert later.cached >= first.total_tokens - 1


def test_a_turn_that_the_limit_cut_in_mid_thought_is_closed_as_the_template_closes_it(serve, toy):
    server = serve(toy(), reply_reserve=0)
    assert_matches_mlx_lm(server, toy(), [NEXT, server.chat([NEXT], max_tokens=5).message, NEXT])


@pytest.mark.parametrize("limit", ["cache_size", "memory"])
def test_a_prewarm_that_could_not_be_kept_is_not_computed(serve, toy, monkeypatch, passes, limit):
    """It would fit only by evicting the real turn."""
    server = serve(toy("hybrid"), cache_size=280_000 if limit == "cache_size" else None, disk_cache_size=0)
    pool, prewarm, offered = server.daemon.core.pool, ModelPool.prewarm, threading.Event()

    def recorded(*arguments):
        passes.clear()
        with monkeypatch.context() as patch:
            if limit == "memory":
                patch.setattr(
                    server.daemon.device, "capacity", pool.ledger.weight_bytes + 2 * server.cache.size
                )
            prewarm(*arguments)
        offered.set()

    monkeypatch.setattr(ModelPool, "prewarm", recorded)
    first = server.chat([user(filler(80))])
    until(lambda: offered.is_set() and server.is_idle)
    assert not passes
    assert server.score([user(filler(80)), first.message, NEXT]).cached == first.total_tokens - 1


@pytest.mark.parametrize("arch", ["hybrid", "sliding"])
def test_a_new_chat_finds_the_system_prompt_after_a_prewarm_and_a_restart(serve, toy, arch):
    folder, system = toy(arch, "thinker", "drops"), {"role": "system", "content": filler(600)}
    server = serve(folder)
    server.chat([system, NEXT], thinking_budget=3)
    until(lambda: prewarmed(server))
    server.stop()
    assert serve(folder).score([system, user("Another chat")]).cached >= 600
