"""Errors from MLX, raised where Metal would raise them, and the check that a server gets over them."""

import random
import sys
import threading
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from unittest import mock

import mlx.core as mx
import pytest

from mlxserve.runner import memory
from mlxserve.runner.model import Model
from support.generated import SEED
from support.harness import TOLERANCE, until

METAL_ERROR = "[METAL] Command buffer execution failed"
OUT_OF_MEMORY = f"{METAL_ERROR}: Insufficient Memory"  # this one also makes the prompt cache shrink
_CALLERS_IN_A_PLACE = 2


def break_passes(monkeypatch, when):
    forward = Model.forward

    def faulty(model, inputs, caches):
        logits = forward(model, inputs, caches)  # first, so that the state is left half changed
        if when(inputs):
            raise RuntimeError(METAL_ERROR)
        return logits

    monkeypatch.setattr(Model, "forward", faulty)


class Evaluations:
    """Counts where one server's engine has MLX evaluate something, and makes one such call fail."""

    def __init__(self, server, failing_call=None, message=METAL_ERROR):
        """`failing_call` is a place in the code, and which of the calls from there."""
        self.calls, self.has_failed = Counter(), False
        self._thread, self._failing_call, self._message = server.daemon.core._thread, failing_call, message
        watched = {name: self._watched(getattr(mx, name)) for name in ("eval", "async_eval", "synchronize")}
        self._patch = mock.patch.multiple(mx, **watched)

    def __enter__(self):
        self._patch.start()
        return self

    def __exit__(self, *_):
        self._patch.stop()

    def _watched(self, evaluate):
        def watched(*arrays):
            if threading.current_thread() is self._thread:
                callers = islice(traceback.walk_stack(sys._getframe(1)), _CALLERS_IN_A_PLACE)
                place = (evaluate.__name__, *(frame.f_code.co_qualname for frame, _ in callers))
                self.calls[place] += 1
                if (place, self.calls[place]) == self._failing_call:
                    self.has_failed = True
                    raise RuntimeError(self._message)
            return evaluate(*arrays)

        return watched


def scored_chat(messages, **fields):
    """A request whose log-probabilities show any error in its context."""
    body = {"messages": messages, "temperature": 0, "enable_thinking": False, "top_logprobs": 3}
    return "/v1/chat/completions", body | fields


def numbers_in(response):
    """The log-probabilities, vectors or scores of a reply."""
    assert response.status_code == 200, response.text
    reply = response.json()
    if "embeddings" in reply:
        return [number for vector in reply["embeddings"] for number in vector]
    if "results" in reply:
        return [each["relevance_score"] for each in sorted(reply["results"], key=lambda each: each["index"])]
    tokens = reply["choices"][0]["logprobs"]["content"]
    return [top["logprob"] for token in tokens for top in token["top_logprobs"]]


def send_together(server, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        responses = list(pool.map(lambda request: server.http.post(request[0], json=request[1]), requests))
    until(lambda: server.is_idle)
    return responses


def assert_survives_mlx_errors(server, reference, requests_for, count):
    """Make `count` evaluations fail, one in each round. The places take turns, so rare ones are reached.

    `requests_for` gives a round's requests from its number. They are sent again afterwards, and then use
    whatever was stored. `reference` is a server with no cache and no drafter.
    """
    chance, num_injected, num_failed = random.Random(SEED), 0, 0
    with Evaluations(server) as sound:
        for _ in range(2):
            send_together(server, requests_for(0))
    # That probe asks whether the device itself is gone, and the engine is meant to stop if it fails.
    places = sorted(place for place in sound.calls if place[:2] != ("eval", memory.check_device.__qualname__))
    chance.shuffle(places)
    number = 0
    while num_injected < count:  # a round may not reach its place
        number += 1
        assert number <= count * len(places), "too few errors could be injected"
        requests, place = requests_for(number), places[number % len(places)]
        expected = [numbers_in(response) for response in send_together(reference, requests)]
        call = (place, chance.randint(1, max(1, sound.calls[place] // 2)))
        with Evaluations(server, call, chance.choice([METAL_ERROR, OUT_OF_MEMORY])) as faulty:
            responses = send_together(server, requests) + send_together(server, requests)
        failures = [response for response in responses if METAL_ERROR in response.text]
        assert len(failures) <= faulty.has_failed, call
        if any(response in failures for response in responses[len(requests) :]):
            responses += send_together(server, requests)
        for index, response in enumerate(responses):
            if response not in failures:
                wanted = expected[index % len(requests)]
                assert numbers_in(response) == pytest.approx(wanted, abs=TOLERANCE), (call, index)
        num_injected, num_failed = num_injected + faulty.has_failed, num_failed + len(failures)
    print(f"{count} errors at {len(places)} places failed {num_failed} requests")
