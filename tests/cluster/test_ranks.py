"""Ranks as real processes on MLX's ring, held to what one process gives."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import pytest

from support.drafter_toys import build_qwen3_5
from support.embedding import edit_json, loaded, refusal
from support.harness import (
    ANSWER,
    QUESTION,
    TOLERANCE,
    TOOLS,
    assert_matches_mlx_lm,
    assert_same_scores,
    filler,
    free_port,
    user,
)
from support.ranks import IMPATIENT, KEY, PIPELINE, Cluster, patched

FOUR_LAYERS = {"num_hidden_layers": 4}
WIDE = {"num_attention_heads": 4, "num_key_value_heads": 2}
ANY_JSON = {"type": "json_schema", "json_schema": {"schema": {"const": "yes, yes, yes, yes"}}}


def mixed_requests(client):
    """Of many lengths, long enough to refill a shared buffer, with drafts, samples, a schema and a call."""

    def ask(number):
        fields = [
            {"thinking_budget": 150, "pace_thinking": True},
            {"thinking_budget": 260, "temperature": 0.8, "seed": 3, "stop_thinking_when_sure": True},
            {"thinking_budget": 5, "response_format": ANY_JSON},
            {"thinking_budget": 2, "tools": TOOLS, "tool_choice": "required", "logit_bias": {"34": 100}},
            {"thinking_budget": 250, "repetition_penalty": 1.1, "stop_thinking_when_sure": True},
        ][number]
        question = [user(filler(20 + 70 * number, str(number)))]
        reply = client.chat(question, max_tokens=400, top_logprobs=5, parallel_tool_calls=False, **fields)
        return reply, client.score([*question, reply.message | {"tool_calls": []}, *QUESTION])

    with ThreadPoolExecutor(5) as pool:
        return list(pool.map(ask, range(5)))


@pytest.mark.parametrize(
    ("arch", "options", "method", "limits", "more"),
    [
        # Some stage has only recurrent layers, and the prompt cache must evict.
        ("hybrid", FOUR_LAYERS, "auto", ["1GB", "16MB", "64MB"], {"cache_size": "1MB"}),
        ("moe", {}, "pipeline", ["1GB", "1GB"], {"kv_bits": 8}),
        ("plain", WIDE, "auto", ["1GB", "64MB"], {}),
    ],
    ids=["three stages", "quantised", "tensor"],
)
@pytest.mark.slow
def test_several_ranks_give_what_one_gives(serve, toy, tmp_path, arch, options, method, limits, more):
    folder = toy(arch, "rambling", **options)
    flags = [word for name, value in more.items() for word in (f"--{name.replace('_', '-')}", value)]
    each = {rank: {"flags": ["--memory-limit", limit]} for rank, limit in enumerate(limits)}
    each[0]["flags"] += flags  # the others take these from rank 0
    with Cluster(
        tmp_path, folder, "--shard", method, "--speculate", "lookup", size=len(limits), each=each
    ) as cluster:
        alone = mixed_requests(serve(folder, speculate="off", **more))
        together = mixed_requests(cluster)
        for (reply, next_turn), (expected, expected_turn) in zip(together, alone, strict=True):
            assert (reply.reasoning, reply.content, reply.calls) == (
                expected.reasoning,
                expected.content,
                expected.calls,
            )
            tolerance = 0.05 if "kv_bits" in more else TOLERANCE
            assert next_turn.top_logprobs == pytest.approx(expected_turn.top_logprobs, abs=tolerance)
        assert sum(reply["timings"]["draft_n_accepted"] for reply, _ in together) > 0
        assert sum(reply["timings"].get("trial_tokens", 0) for reply, _ in together) > 0
        assert any(next_turn.cached for _, next_turn in together)
        cluster.processes[0].terminate()
        assert cluster.exit_codes() == [0] * len(limits)


@pytest.mark.parametrize("method", ["pipeline", "tensor"])
@pytest.mark.slow
def test_a_model_with_a_drafter_and_a_vision_tower_serves_text(tmp_path, method):
    folder = build_qwen3_5(tmp_path / "qwen", "inline")
    with Cluster(tmp_path, folder, "--shard", method) as cluster:
        assert_matches_mlx_lm(cluster, build_qwen3_5(tmp_path / "bare", "stripped"), [user(filler(300))])
        assert "a model's own drafter, pictures and other models are off" in cluster.log(0)
        picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
        assert "--shard" in refusal(cluster, "/v1/chat/completions", messages=[user([picture])])


def test_a_cluster_in_use(toy, encoders, tmp_path, cli):
    folder = toy("hybrid", **FOUR_LAYERS)
    with Cluster(
        tmp_path, folder, *PIPELINE, "--models-dir", encoders, each={1: {"flags": ["--memory-limit", "32MB"]}}
    ) as cluster:
        port = ["--port", httpx.URL(cluster.url).port]
        first, second = cli("status", *port).stdout.splitlines()[-2:]
        assert first.startswith("Rank 0") and first.endswith("layers 2 to 4 of 4")
        assert second.startswith("Rank 1") and second.endswith("of 32.0 MB, for layers 1 to 1 of 4")
        assert all(rank["memory_bytes"] for rank in cluster.http.get("/v1/status").json()["ranks"])

        assert len(cluster.http.get("/v1/models?task=all").json()["data"]) == 1
        assert "runs only" in refusal(cluster, "/api/embed", model="bert", input="a")
        assert "runs only" in refusal(
            cluster, "/v1/chat/completions", model="qwen3_reranker", messages=QUESTION
        )

        cli("unload", *port)
        assert not loaded(cluster)
        assert_matches_mlx_lm(cluster, folder, [user(filler(600))])
        assert not list(tmp_path.rglob("*.safetensors")) and KEY not in cluster.log(0) + cluster.log(1)


@pytest.mark.slow
def test_short_memory_on_one_rank_parks_requests_on_all(serve, toy, tmp_path):
    folder, fields = toy("moe", "runaway"), {"thinking_budget": 1300, "top_logprobs": 5}
    alone = serve(folder, cache_size=0, speculate="lookup")
    with Cluster(tmp_path, folder, *PIPELINE, each={1: {"flags": ["--memory-limit", "7MB"]}}) as cluster:
        questions = [[user(filler(100, str(number)))] for number in range(4)]
        with ThreadPoolExecutor(4) as pool:
            replies = list(pool.map(partial(cluster.chat, **fields), questions))
        assert [reply.content for reply in replies] == [ANSWER] * 4
        for question, reply in zip(questions, replies, strict=True):
            assert_same_scores(reply, alone.chat(question, **fields))
        assert "Memory is short" in cluster.log(0)
        assert "prompt is too long" in cluster.post([user(filler(20_000))]).text


@pytest.mark.parametrize(
    ("lost", "fault"), [(2, signal.SIGKILL), (1, signal.SIGSTOP)], ids=["killed", "frozen"]
)
@pytest.mark.slow
def test_a_lost_rank_is_named_and_ends_all_the_others(toy, tmp_path, lost, fault):
    each = {rank: {"command": IMPATIENT} for rank in range(3)}
    with Cluster(tmp_path, toy("hybrid", "runaway", **FOUR_LAYERS), *PIPELINE, size=3, each=each) as cluster:
        with ThreadPoolExecutor(1) as pool:
            asked = pool.submit(cluster.post)
            cluster.wait_for_a_thought()
            cluster.processes[lost].send_signal(fault)
            assert asked.result().status_code == 503 and f"Rank {lost}" in asked.result().text
        for rank in {0, 1, 2} - {lost}:
            assert cluster.processes[rank].wait(60) == 1 and f"Rank {lost}" in cluster.log(rank)


def test_a_rank_that_disagrees_computes_nothing_more(toy, tmp_path):
    forgetful = patched("from mlxserve.cache.tree import PrefixTree\nPrefixTree.insert = lambda *_: None")
    with Cluster(
        tmp_path, toy("hybrid"), *PIPELINE, "--no-prewarm", each={1: {"command": forgetful}}
    ) as cluster:
        assert cluster.chat(thinking_budget=0).content == ANSWER
        response = cluster.post()
        assert response.status_code == 503 and "Rank 1 has stopped. It disagrees" in response.text
        assert cluster.exit_codes() == [1, 1]


@pytest.mark.slow
def test_only_a_rank_with_the_key_and_the_same_checkpoint_joins(toy, tmp_path):
    stranger = {1: {"variables": {"MLXSERVE_CLUSTER_KEY": "another"}}}
    with Cluster(tmp_path, toy("hybrid"), *PIPELINE, each=stranger, wait=False) as cluster:
        assert cluster.processes[1].wait(120) == 1 and "another MLXSERVE_CLUSTER_KEY" in cluster.log(1)
        assert cluster.http.get("/health").json()["status"] == "loading"
        assert "Rank 1 has not joined yet" in cluster.post().text
        other = shutil.copytree(toy("hybrid"), tmp_path / "other")
        edit_json(other / "config.json", rms_norm_eps=0.01)
        cluster.start(1, flags=["--model", other])
        assert cluster.exit_codes() == [1, 1, 1]
        for rank in (0, 1):
            assert "Rank 1 has another checkpoint" in cluster.log(rank) and "Traceback" not in cluster.log(
                rank
            )


@pytest.mark.slow
def test_a_rank_with_another_hostfile_does_not_join(toy, tmp_path):
    addresses = [[f"127.0.0.1:{free_port()}"] for _ in range(3)]
    (other := tmp_path / "other.json").write_text(json.dumps([addresses[0], addresses[2]]))
    each = {1: {"variables": {"MLX_HOSTFILE": str(other)}}}
    with Cluster(
        tmp_path, toy("hybrid"), *PIPELINE, each=each, addresses=addresses[:2], wait=False
    ) as cluster:
        assert cluster.exit_codes() == [1, 1] and "Rank 1 has another hostfile" in cluster.log(0)


@pytest.mark.slow
def test_a_rank_does_not_reload_files_that_have_changed(toy, tmp_path, cli):
    own = shutil.copytree(toy("hybrid"), tmp_path / "own")
    with Cluster(tmp_path, toy("hybrid"), *PIPELINE, each={1: {"flags": ["--model", own]}}) as cluster:
        cli("unload", "--port", httpx.URL(cluster.url).port)
        shutil.copy(toy("hybrid", "runaway") / "model.safetensors", own)
        assert "have changed since it joined" in cluster.post().text
        assert cluster.exit_codes() == [1, 1]


@pytest.mark.slow
def test_a_load_that_fails_for_a_lost_rank_is_not_called_permanent(toy, tmp_path):
    """Rank 1's load fails as MLX's link would make it, just before rank 0 hears that rank 2 has gone."""
    gone = tmp_path / "gone"
    start = "import os, pathlib, time\nfrom mlxserve.runner.model import Model\n"
    start += f"gone = pathlib.Path({str(gone)!r})\n"
    fails = "def load(_):\n  gone.touch()\n  raise RuntimeError('a peer was lost')\nModel.load = load"
    dies = "def load(_):\n  while not gone.exists(): time.sleep(0.01)\n  time.sleep(0.2)\n  os._exit(9)"
    each = {
        1: {"command": patched(start + fails)},
        2: {"command": patched(f"{start}{dies}\nModel.load = load")},
    }
    with Cluster(tmp_path, toy("hybrid", **FOUR_LAYERS), *PIPELINE, size=3, each=each, wait=False) as cluster:
        assert cluster.exit_codes() == [1, 1, 9]
        assert all("Rank 2 has gone away" in cluster.log(rank) for rank in (0, 1))


@pytest.mark.slow
def test_a_model_that_cannot_be_split_ends_every_rank_with_the_reason(toy, tmp_path):
    with Cluster(tmp_path, toy("plain", num_key_value_heads=1), "--shard", "auto", wait=False) as cluster:
        assert cluster.exit_codes() == [1, 1]
        for rank in (0, 1):
            assert "heads do not divide by 2 (num_key_value_heads is 1)" in cluster.log(rank).splitlines()[-1]
