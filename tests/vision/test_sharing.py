"""Pictures share the thread and the memory with everything else."""

import gc
import itertools
import weakref

import mlx.core as mx
import pytest

from mlxserve.engine.commands import Cancel
from mlxserve.runner.runner import ModelRunner
from mlxserve.runner.vision.qwen import Qwen
from support.harness import ANSWER, filler, until
from support.memory_watch import as_a_cpu_frees
from support.vision_toys import picture, user
from support.vision_toys.qwen import assert_matches_mlx_vlm

ASKED = [user("Look: ", picture(1), " What is it?")]


def test_a_stream_steps_between_the_layers_of_the_tower(serve, seer, monkeypatch):
    server, kinds, execute = serve(seer("runaway"), speculate="off"), [], ModelRunner.execute

    def recorded(runner, step, *others):
        if step.encode or step.chunks:
            kinds.append("encode" if step.encode else "prefill" if step.is_prefill else "decode")
        return execute(runner, step, *others)

    stream, _ = server.start_thinking()
    monkeypatch.setattr(ModelRunner, "execute", recorded)
    assert server.chat(ASKED, thinking_budget=0).content == ANSWER
    stream.close()
    assert kinds.count("encode") > 2 and ("encode", "encode") not in itertools.pairwise(kinds)


def loaded_bytes(server):
    until(lambda: server.is_idle)
    return sum(server.http.get("/v1/status").json()["loaded"].values())


def test_the_tower_comes_with_the_first_picture_and_gives_way_to_a_long_text(serve, seer):
    server = serve(seer(), memory_limit="12MB", prewarm=False)
    server.chat(thinking_budget=0)
    without = loaded_bytes(server)
    assert server.runner._vision._tower is None
    assert_matches_mlx_vlm(server, seer(), ASKED)
    assert loaded_bytes(server) == without + server.runner.sizes.tower.weight_bytes > without

    fitting = (n for n in range(4000, 0, -100) if server.post([user(filler(n))], max_tokens=9).is_success)
    assert next(fitting) > 500
    assert loaded_bytes(server) == without and server.runner._vision._tower is None
    assert_matches_mlx_vlm(server, seer(), [user(picture(2))])


@as_a_cpu_frees
def test_a_picture_takes_no_more_memory_than_was_set_aside(serve, seer):
    server = serve(seer(), cache_size=0)
    server.chat(thinking_budget=0)
    until(lambda: server.is_idle)
    pool, least = server.daemon.core.pool, [server.daemon.device.capacity]
    features = Qwen.features

    def measured(*given):
        least.append(pool.ledger.unreserved_bytes())
        return features(*given)

    idle, before = pool.ledger.unreserved_bytes(), mx.get_active_memory()
    mx.reset_peak_memory()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Qwen, "features", measured)
        server.chat([user(picture(1, (512, 512)))], max_tokens=1)
    set_aside = idle - min(least) - server.runner._vision._kept_bytes
    assert set_aside / 4 < mx.get_peak_memory() - before < set_aside


def test_a_picture_that_cannot_fit_names_the_setting(serve, seer):
    response = serve(seer(), memory_limit="12MB").post([user(picture(1, (512, 512)))])
    assert response.json()["error"]["code"] == "insufficient_memory" and "--image-tokens" in response.text


def test_a_tower_that_fails_ends_only_its_request(serve, seer, monkeypatch):
    server = serve(seer())
    with monkeypatch.context() as patch:
        patch.setattr(Qwen, "fit_tensors", lambda *_: {})
        assert "Cannot load the vision tower" in server.post(ASKED).text
    assert_matches_mlx_vlm(server, seer(), ASKED)


def test_a_request_that_is_parked_with_no_cache_sees_its_picture_again(serve, seer, monkeypatch):
    server, parked = serve(seer(), cache_size=0, speculate="off"), []
    take_outputs = server.scheduler.take_outputs

    def parking_once():
        for sequence in server.scheduler.running.values():
            if sequence.output.num_tokens == 2 and not parked:
                parked.append(server.scheduler.park(sequence))
        return take_outputs()

    monkeypatch.setattr(server.scheduler, "take_outputs", parking_once)
    reply = assert_matches_mlx_vlm(server, seer(), ASKED)
    assert parked and reply["timings"]["forward_tokens"] > 2 * reply.prompt_tokens


def test_a_turn_whose_pictures_are_cached_takes_no_memory_for_them(serve, seer):
    opening = [user(filler(600), picture(4, (512, 512)), "What is it?")]
    server = serve(seer(), prewarm=False)
    first = server.chat(opening, thinking_budget=0)
    server.stop()
    server = serve(seer(), prewarm=False)
    without = loaded_bytes(server)
    assert server.chat([*opening, first.message, user("And?")], thinking_budget=0).cached > 800
    assert loaded_bytes(server) == without


def test_a_picture_that_left_the_cache_after_all_is_given_its_memory(serve, seer, monkeypatch):
    server = serve(seer(), prewarm=False)
    without = loaded_bytes(server)
    monkeypatch.setattr(ModelRunner, "cached_length", lambda _, request: len(request.prompt))
    assert_matches_mlx_vlm(server, seer(), ASKED)
    assert loaded_bytes(server) == without + server.runner.sizes.tower.weight_bytes


def test_cancelling_in_mid_picture_frees_its_state_at_once(serve, seer, monkeypatch):
    server, states, execute = serve(seer(), cache_size=0), [], ModelRunner.execute

    def cancelling(runner, step, *others):
        if step.encode and not states:
            states.append(weakref.ref(runner._states[step.encode.id]))
            server.daemon.core.send(Cancel(step.encode.id))
        return execute(runner, step, *others)

    monkeypatch.setattr(ModelRunner, "execute", cancelling)
    gc.disable()
    try:
        assert server.post(ASKED).status_code == 499
        until(lambda: server.is_idle)
        assert states[0]() is None
    finally:
        gc.enable()


def test_features_that_are_not_finite_never_reach_the_model(serve, seer, monkeypatch):
    features = Qwen.features
    monkeypatch.setattr(Qwen, "features", lambda *given: features(*given) * mx.inf)
    assert "not finite" in serve(seer()).post(ASKED).json()["error"]["message"]
