"""Hostfiles, splits, the shared budget and the link, with no second process."""

import errno
import json
import random
import re
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from unittest import mock
from unittest.mock import Mock

import mlx.core as mx
import pytest
from mlx_lm.models.cache import make_prompt_cache

from mlxserve.cache.footprint import Footprint, LayerFootprint
from mlxserve.config.cluster import check_features, read_topology
from mlxserve.config.settings import Settings
from mlxserve.engine.sizes import ModelSizes
from mlxserve.errors import MlxserveError
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.runner.cluster.agreement import ShareFacts, combine
from mlxserve.runner.cluster.follower import Follower
from mlxserve.runner.cluster.link import Link, WrongKey
from mlxserve.runner.cluster.messages import Farewell, Shrink
from mlxserve.runner.cluster.sharding import Shard, split_layers
from mlxserve.runner.model import Model
from mlxserve.runner.patches.layers import make_a_stage
from support.harness import ANSWER, ServerProcess

RING = [["10.0.0.1:5000"], ["10.0.0.2:5000"]]
HOSTS = [
    {"ssh": "one", "ips": ["10.0.0.1"], "rdma": [None, "rdma_en2"]},
    {"ssh": "two", "ips": ["10.0.0.2"], "rdma": ["rdma_en2", None]},
]


@pytest.fixture
def topology(tmp_path, monkeypatch):
    for name in ("MLX_RANK", "MLX_HOSTFILE", "MLX_IBV_DEVICES"):
        monkeypatch.delenv(name, raising=False)

    def read(content, encoding="utf-8", **settings):
        (file := tmp_path / "hosts.json").write_text(
            content if isinstance(content, str) else json.dumps(content), encoding
        )
        return read_topology(
            Settings(**{"shard": "auto", "rank": 1, "hostfile": file, "cluster_key": "sesame"} | settings)
        )

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_ring_as_mlx_lists_it(topology, encoding):
    found = topology(RING, encoding)
    assert (found.rank, found.size, found.backend, found.address) == (1, 2, "ring", ("10.0.0.1", 5000))
    assert json.loads(found.files["MLX_HOSTFILE"]) == RING and "sesame" not in repr(found)


def test_the_hostfiles_of_mlx_launch(topology):
    for content in (HOSTS, {"backend": "ring", "hosts": HOSTS}):
        assert json.loads(topology(content).files["MLX_HOSTFILE"]) == [["10.0.0.1:32323"], ["10.0.0.2:32324"]]
    jaccl = topology({"backend": "jaccl-ring", "hosts": HOSTS, "envs": ["MLX_METAL_FAST_SYNCH=1"]})
    assert jaccl.variables == {
        "MLX_METAL_FAST_SYNCH": "1",
        "MLX_RANK": "1",
        "MLX_JACCL_COORDINATOR": "10.0.0.1:32323",
        "MLX_JACCL_RING": "1",
    }
    assert (jaccl.backend, json.loads(jaccl.files["MLX_IBV_DEVICES"])) == (
        "jaccl",
        [host["rdma"] for host in HOSTS],
    )


def test_mlxs_variables_come_first(topology, tmp_path, monkeypatch):
    (devices := tmp_path / "devices").write_text(json.dumps([host["rdma"] for host in HOSTS]))
    for name, value in {
        "MLX_RANK": 0,
        "MLX_IBV_DEVICES": devices,
        "MLX_JACCL_COORDINATOR": "10.0.0.9:7",
    }.items():
        monkeypatch.setenv(name, str(value))
    found = topology(RING)
    assert (found.rank, found.backend, found.address) == (0, "jaccl", ("10.0.0.9", 7))


@pytest.mark.parametrize(
    ("content", "settings", "cause"),
    [
        (RING, {"cluster_key": None}, "MLXSERVE_CLUSTER_KEY"),
        (RING, {"rank": None}, "--rank"),
        (RING, {"hostfile": None}, "--hostfile"),
        (RING, {"hostfile": "/nowhere"}, "Cannot read /nowhere"),
        (RING, {"rank": 2}, "only ranks 0 to 1"),
        (RING[:1], {}, "at least two"),
        ("", {}, "at least two"),
        ("[[", {}, "not valid JSON"),
        (["10.0.0.1"], {}, "not one of MLX's hostfiles"),
        ([RING[0], ["10.0.0.2"]], {}, "'10.0.0.2' is not a rank's address"),
        ([RING[0], []], {}, "no address for rank 1"),
    ],
)
def test_a_mistake_in_the_set_up_is_named(topology, content, settings, cause):
    with pytest.raises(MlxserveError, match=cause):
        topology(content, **settings)


def test_what_does_not_work_is_refused_by_name():
    with pytest.raises(MlxserveError, match="--stream-experts and --draft-model cannot be used with --shard"):
        check_features(Settings(shard="auto", stream_experts=True, draft_model="small"))
    assert not Settings(shard="auto").wants_drafter


@pytest.mark.parametrize(
    ("layer_bytes", "rooms", "split"),
    [
        ([1] * 8, [50, 50], [4, 4]),
        ([1] * 8, [96, 32], [6, 2]),
        ([1] * 6, [10, 20, 30], [1, 2, 3]),
        ([1, 1, 1, 1, 4, 4], [2, 1], [2, 4]),  # rank 0 has the last layers, which are larger here
        ([1] * 3, [1000, -5, 1], [1, 1, 1]),
    ],
)
def test_layers_are_split_by_memory(layer_bytes, rooms, split):
    assert split_layers(layer_bytes, rooms) == split


@pytest.mark.parametrize(
    ("arch", "options", "method", "size", "message"),
    [
        ("plain", {"num_attention_heads": 6, "num_key_value_heads": 3}, "tensor", 2, "is 3.*work on 3 Macs"),
        (
            "plain",
            {"num_attention_heads": 4, "num_key_value_heads": 2},
            "pipeline",
            2,
            "none for qwen3. --shard tensor",
        ),
        ("moe", {"num_hidden_layers": 2}, "pipeline", 3, "only 2 layers"),
        (
            "moe",
            {"num_attention_heads": 4, "num_key_value_heads": 2},
            "tensor",
            2,
            "groups.*--shard pipeline",
        ),
        ("sliding", {}, "tensor", 2, "cannot shard olmo3. Run it on one Mac"),
    ],
)
def test_a_split_that_cannot_be_says_what_would_work(toy, arch, options, method, size, message):
    checkpoint, group = (
        Checkpoint.read("toy", toy(arch, **options)),
        mock.Mock(size=lambda: size, rank=lambda: 0),
    )
    with pytest.raises(MlxserveError, match=message):
        Model(checkpoint, Settings(), Shard(checkpoint, group, (method,), (10**9,) * size))


def test_what_fits_the_one_budget_fits_every_rank():
    chance = random.Random(0)

    def share():
        kinds = [LayerFootprint(fixed_bytes=9000), LayerFootprint(bytes_per_token=64, max_tokens=128)]
        snapshot = tuple(chance.choices(kinds, k=chance.randrange(4)))
        attention = (LayerFootprint(bytes_per_token=512),) * chance.randrange(4)
        sizes = ModelSizes(chance.randrange(10**6), Footprint(attention + snapshot), Footprint(snapshot))
        return ShareFacts("", sizes, chance.randrange(2 * 10**6, 10**8), 0, False, (), 0)

    for _ in range(200):
        whole = combine(shares := [share() for _ in range(3)])
        for tokens, each in [(tokens, each) for tokens in (1, 100, 50_000) for each in shares]:
            assert each.sizes.context.of(tokens) * whole.room <= whole.sizes.context.of(tokens) * each.room


def linked(key, other_key):
    """Both ends, and all that either sent."""
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(2) as pool:
        ends = socket.create_connection(listener.getsockname()), listener.accept()[0]
        spies = [mock.Mock(wraps=end) for end in ends]
        follower, leader = (
            pool.submit(Link, spies[0], other_key, is_leader=False),
            pool.submit(Link, spies[1], key, is_leader=True),
        )
    return leader, follower, b"".join(call.args[0] for spy in spies for call in spy.sendall.call_args_list)


def test_the_key_never_travels_and_messages_are_only_data():
    leader, follower, sent = linked("sesame", "sesame")
    assert b"sesame" not in sent
    leader.result().send(Shrink(7))
    assert follower.result().receive() == Shrink(7)
    leader.result()._socket.sendall(b"system {}\n")
    assert "cannot read" in follower.result().receive().cause
    leader.result().close()
    assert follower.result().receive() == Farewell("has gone away")
    follower.result().close()
    assert all(isinstance(end.exception(), WrongKey) for end in linked("sesame", "barley")[:2])


def test_a_single_mac_imports_none_of_it(small_toy, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    with tempfile.TemporaryFile("w+") as log:
        with ServerProcess(small_toy(), stderr=log) as server:
            assert server.chat(thinking_budget=0).content == ANSWER
        log.seek(0)
        imported = re.findall(r"mlxserve\.[\w.]+", log.read())
    assert "mlxserve.runner.runner" in imported and not [name for name in imported if "cluster" in name]


def test_a_stage_computes_nothing_until_its_input_has_arrived(toy, monkeypatch):
    """So no GPU work waits for another Mac, which macOS would abort."""
    events, evaluate = [], mx.eval
    trunk = Model(Checkpoint.read("toy", toy("moe")), Settings()).module.model
    trunk.pipeline_rank, trunk.pipeline_size = 1, 3
    make_a_stage(trunk)
    for name in ("recv_like", "send", "all_gather"):
        monkeypatch.setattr(mx.distributed, name, lambda x, *_, name=name: events.append(name) or x)
    monkeypatch.setattr(mx, "eval", lambda *arrays: events.append("wait") or evaluate(*arrays))
    trunk(mx.array([[1, 2]]), make_prompt_cache(trunk))
    assert events == ["recv_like", "wait", "send", "wait", "all_gather", "wait"]


def test_a_rank_that_cannot_connect_says_why_once(topology, monkeypatch, caplog):
    denied = OSError(errno.EHOSTUNREACH, "No route to host")
    monkeypatch.setattr("socket.create_connection", Mock(side_effect=[denied, denied, KeyboardInterrupt]))
    monkeypatch.setattr("mlxserve.runner.cluster.follower._RETRY_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        Follower(topology(RING), None)._connect()
    assert caplog.text.count("No route to host") == 1 and "Local Network permission" in caplog.text
