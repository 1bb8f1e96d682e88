"""Whatever else is sent or fails, a stored response goes on from the same conversation, or is not found."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from mlxserve.api.openai.responses.store import ResponseStore
from support.generated import RESPONSES, SEED, assert_served_or_refused, generate
from support.harness import trial_size, user
from support.injected import METAL_ERROR, break_passes

PATH = "/v1/responses"


def create(server, previous=None, text="And?", **fields):
    body = {"previous_response_id": previous, "input": text, "temperature": 0, "thinking_budget": 0}
    return server.http.post(PATH, json=body | {"max_output_tokens": 12} | fields)


def length_after(server, response_id):
    """Of the prompt that continues it. None if it is not stored."""
    reply = create(server, response_id, store=False).json()
    if reply["error"]:
        assert reply["error"]["code"] == "previous_response_not_found"
        return None
    return reply["usage"]["input_tokens"]


def test_bad_continuations_change_no_stored_conversation(serve, small_toy):
    server = serve(small_toy(max_position_embeddings=1024), max_tokens=16)
    first = create(server).json()["id"]
    cut = create(server, first, max_output_tokens=2, enable_thinking=False).json()["id"]
    called = server.http.post(PATH, json=RESPONSES).json()["id"]
    lengths = {response_id: length_after(server, response_id) for response_id in (first, cut, called)}
    inputs = [[], [user("Hi")], [{"role": "assistant", "content": "The"}], RESPONSES["input"][1:]]
    routes = [
        (PATH, {"previous_response_id": response_id, "input": items, "store": True, "stream": stream})
        for response_id in lengths
        for items in inputs
        for stream in (False, True)
    ]
    assert_served_or_refused(server, lambda chance: generate(chance, routes), trial_size(40, 600))
    for method in ("GET", "DELETE"):  # no route retrieves or deletes a response
        assert server.http.request(method, f"{PATH}/{first}").json()["error"]["code"] == "unknown_route"
    assert server.http.delete(f"/v1/requests/{first}").status_code == 404
    assert all(lengths.values()) and lengths == {each: length_after(server, each) for each in lengths}


def test_a_turn_that_fails_is_not_stored_and_can_be_tried_again(shared_runaway, monkeypatch):
    server = shared_runaway
    first = create(server).json()["id"]
    length = length_after(server, first)
    endless = {"previous_response_id": first, "input": "Fail", "temperature": 0, "stream": True}
    # The stream must begin first: a failure before that is a plain 500, which names no response.
    with server.http.stream("POST", PATH, json=endless) as response, monkeypatch.context() as patch:
        break_passes(patch, lambda _: True)
        failed = response.read().decode()
    assert METAL_ERROR in failed and "response.failed" in failed
    failed_id = "resp_" + failed.partition('"resp_')[2].partition('"')[0]
    assert (length_after(server, failed_id), length_after(server, first)) == (None, length)


def test_conversations_that_race_in_a_full_store_are_whole_or_gone(serve, small_toy, monkeypatch):
    monkeypatch.setattr("mlxserve.api.openai.ResponseStore", partial(ResponseStore, capacity=8000))
    server, stored = serve(small_toy()), []

    def turn(number):
        chance = random.Random(f"{SEED} {number}")
        previous, depth = chance.choice([(None, 0), *stored[-12:]])
        reply = create(server, previous, f"{number % 7}").json()
        if reply["error"]:
            assert reply["error"]["code"] == "previous_response_not_found"
            return None
        stored.append((reply["id"], depth + 1))
        return depth, reply["usage"]["input_tokens"]

    with ThreadPoolExecutor(4) as pool:
        lengths = set(filter(None, pool.map(turn, range(trial_size(24, 200)))))
    assert len(lengths) == len(dict(lengths)) > 1, "every turn is as long as any other"
    assert any(length_after(server, response_id) is None for response_id, _ in stored)
