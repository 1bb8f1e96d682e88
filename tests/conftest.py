import contextlib
import functools
import gc
import os
from unittest import mock

import pytest
from click.testing import CliRunner

from mlxserve.system.host import load_fast_blas

# MLX's CPU thread is woken for every operation. Under this policy a wake-up preempts nobody, and with all
# cores busy a toy's step takes a third less.
if hasattr(os, "SCHED_BATCH"):
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
os.environ["MLX_ENABLE_TF32"] = "0"  # newer Macs would round float32 far beyond our tolerance
with mock.patch.dict(os.environ, OPENBLAS_NUM_THREADS="1"):  # on toys, more threads only spin
    load_fast_blas()  # before anything imports MLX

import mlx.core as mx

from mlxserve.cli.app import mlxserve
from mlxserve.runner.batch.batch import Batch
from support import encoder_toys, toys
from support.harness import Server, until


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all that transformers and the client packages import


@pytest.fixture(autouse=True)
def own_home(request, tmp_path, monkeypatch):
    """Keep the user's settings, caches and models out of the tests, and the network too."""
    for name in [name for name in os.environ if name.startswith("MLXSERVE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MLXSERVE_HOME", str(tmp_path / "home"))
    if not request.node.get_closest_marker("models"):
        monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # for child processes
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.fixture(autouse=True)
def own_memory_limit(monkeypatch):
    """MLX has one limit for the process, and crawls above it. So other tests' arrays must not count."""
    set_limit, others = mx.set_memory_limit, mx.get_active_memory()
    set_limit(usual := set_limit(0))
    monkeypatch.setattr(mx, "set_memory_limit", lambda size: set_limit(others + size))
    yield
    set_limit(usual)


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    built = {}

    def build(*recipe, **options):
        key = repr((recipe, options))
        if key not in built:
            built[key] = toys.build(tmp_path_factory.mktemp("toy"), *recipe, **options)
        return built[key]

    return build


@pytest.fixture(scope="session")
def small_toy(toy):
    """One layer of each kind that the architecture has. A step's time goes with the number of layers."""

    def build(arch="plain", *recipe, **options):
        return toy(arch, *recipe, **{"num_hidden_layers": 1} if arch in ("plain", "moe") else {}, **options)

    return build


@pytest.fixture(scope="session")
def seer(tmp_path_factory):
    """Builds toys that see."""

    @functools.cache
    def build(*recipe, **options):
        from support.vision_toys import qwen  # which imports mlx-vlm

        return qwen.build(tmp_path_factory.mktemp("seer"), *recipe, **options)

    return build


@pytest.fixture(scope="session")
def encoders(tmp_path_factory):
    """A models folder with each toy encoder, as toy/KIND."""
    root = tmp_path_factory.mktemp("encoders")
    for kind in (*encoder_toys.EMBEDDERS, *encoder_toys.RERANKERS):
        encoder_toys.build(root / "toy" / kind, kind)
    return root


@pytest.fixture
def serve():
    """Start the real daemon in this process, on a free loopback port, for one test."""
    with contextlib.ExitStack() as servers:
        yield lambda model, **settings: servers.enter_context(Server(model, **settings))


@pytest.fixture(scope="module")
def module_servers():
    servers = {}
    yield servers
    for server in servers.values():  # all at once, since each takes a moment
        server.daemon.stop()
    for server in servers.values():
        server.__exit__()


@pytest.fixture
def shared(module_servers, tmp_path_factory):
    """Like `serve`, for a test that needs no fresh cache or home: a file's tests share each server."""

    def server_for(model, **settings):
        key = repr((model, sorted(settings.items())))
        if key not in module_servers:
            own = {"cache_dir": tmp_path_factory.mktemp("cache")}
            module_servers[key] = Server(model, **own | settings)
        return module_servers[key]

    yield server_for
    for server in module_servers.values():
        cancel_all(server)


def cancel_all(server):
    """So that what one test left running cannot reach the next."""

    def running():
        return server.http.get("/v1/requests").json()["data"]

    for entry in running():
        server.http.delete(f"/v1/requests/{entry['id']}")
    until(lambda: not running())


@pytest.fixture
def shared_thinker(shared, small_toy):
    return shared(small_toy())


@pytest.fixture
def shared_runaway(shared, small_toy):
    return shared(small_toy("plain", "runaway"))


@pytest.fixture
def cli(caplog):
    """Run a command that should succeed, in this process: a new one would take seconds to import."""
    caplog.set_level("INFO", "mlxserve")  # as `main` does. It is put back, whatever the command sets.

    def run(*words, typed=None):
        result = CliRunner().invoke(mlxserve, list(map(str, words)), typed, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result

    return run


@pytest.fixture
def thinker(serve, toy):
    return serve(toy())


@pytest.fixture
def runaway(serve, toy):
    return serve(toy("plain", "runaway"))


@pytest.fixture
def passes(monkeypatch):
    """The shape of every forward pass."""
    shapes, forward = [], Batch.forward

    def recorded(batch, model, inputs, *arguments, **options):
        shapes.append(inputs.shape)
        return forward(batch, model, inputs, *arguments, **options)

    monkeypatch.setattr(Batch, "forward", recorded)
    return shapes
