"""Bad input, errors from MLX and clients that leave, while requests contend for a small memory limit."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.generated import ROUTES, SEED, assert_survives_mutations, encoder_routes
from support.harness import assert_matches_mlx_lm, assert_same_scores, filler, trial_size, until, user
from support.injected import assert_survives_mlx_errors, scored_chat

# Two long thoughts can begin together in this, and only one can end.
TIGHT = {"memory_limit": "3700KB", "speculate": "lookup"}
LONG_THOUGHT = {"enable_thinking": True, "thinking_budget": 320, "max_tokens": 340}


@pytest.fixture
def folder(small_toy):
    return small_toy("plain", "runaway")


def test_no_request_gets_a_5xx_when_memory_is_short(serve, folder, encoders, monkeypatch):
    monkeypatch.setattr("mlxserve.server.encoder_frontend.MAX_TOKENS_TO_ENCODE", 3000)  # to save time
    server = serve(folder, max_tokens=16, models_dir=[encoders], **TIGHT)
    routes = [*ROUTES, *encoder_routes("toy/bert", "toy/bert_reranker")]
    assert_survives_mutations(server, routes, trial_size(30, 400))
    assert server.post([user(filler(5000))]).json()["error"]["code"] == "insufficient_memory"
    assert_matches_mlx_lm(server, folder, [user(filler(300))])


def test_an_error_from_mlx_while_parking_fails_one_request_at_most(serve, folder, caplog):
    def requests_for(number):
        return [scored_chat([user(filler(20, f"{number} {row}"))], **LONG_THOUGHT) for row in range(2)]

    caplog.set_level("INFO", "mlxserve")
    server, reference = serve(folder, **TIGHT), serve(folder, cache_size=0, speculate="lookup")
    assert_survives_mlx_errors(server, reference, requests_for, trial_size(1, 9))
    assert "Memory is short" in caplog.text


def test_clients_that_leave_while_others_are_parked_give_all_memory_back(serve, folder, caplog):
    caplog.set_level("INFO", "mlxserve")
    server, cold = serve(folder, **TIGHT), serve(folder, cache_size=0, speculate="lookup")
    longest = server.chat().reasoning_tokens  # it is cut where memory ends

    def think(number):
        chance, chat = random.Random(f"{SEED} {number}"), [user(filler(20, str(number)))]
        if number % 3 < 2:
            assert_same_scores(*(each.chat(chat, top_logprobs=5, **LONG_THOUGHT) for each in (server, cold)))
            return
        with contextlib.closing(server.stream(chat, **LONG_THOUGHT)) as stream:
            for _ in range(chance.randint(1, 20)):
                next(stream, None)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(think, range(trial_size(3, 18))))
    until(lambda: server.is_idle)
    assert "Memory is short" in caplog.text and server.chat().reasoning_tokens == longest
    assert_matches_mlx_lm(server, folder, [user(filler(20, "2"))])
