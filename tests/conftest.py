import contextlib
import os
from unittest import mock

import pytest

from mlxserve.system.host import load_fast_blas

os.environ["MLX_ENABLE_TF32"] = "0"  # newer Macs would round float32 far beyond our tolerance
with mock.patch.dict(os.environ, OPENBLAS_NUM_THREADS="1"):  # on toys, more threads only spin
    load_fast_blas()  # before anything imports MLX

import toys
from harness import Server
from mlxserve.runner.batch.batch import Batch


@pytest.fixture(autouse=True)
def own_home(request, tmp_path, monkeypatch):
    """Keep the user's settings, caches and models out of the tests, and the network too."""
    for name in [name for name in os.environ if name.startswith("MLXSERVE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MLXSERVE_HOME", str(tmp_path / "home"))
    if not request.node.get_closest_marker("models"):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    built = {}

    def build(*recipe, **options):
        key = repr((recipe, options))
        if key not in built:
            built[key] = toys.build(tmp_path_factory.mktemp("toy"), *recipe, **options)
        return built[key]

    return build


@pytest.fixture
def serve():
    """Start the real daemon in this process, on a free loopback port, for one test."""
    with contextlib.ExitStack() as servers:
        yield lambda model, **settings: servers.enter_context(Server(model, **settings))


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
