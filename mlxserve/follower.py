"""Puts together the parts of a rank that serves no HTTP, and runs them until a signal or rank 0's word."""

import signal

from mlxserve.config.cluster import Topology
from mlxserve.config.settings import Settings
from mlxserve.engine.request import ModelSpec
from mlxserve.models.fetch import fetch_default_model
from mlxserve.server.frontend import Frontend
from mlxserve.system import host


def follow(settings: Settings, topology: Topology) -> None:
    host.load_fast_blas()
    # Only now, after the BLAS that MLX should use.
    from mlxserve.runner.cluster.follower import Follower
    from mlxserve.runner.device import MlxDevice
    from mlxserve.runner.loading import read_tokenizer
    from mlxserve.runner.vision.families import open_family

    def open_model() -> ModelSpec:
        checkpoint = fetch_default_model(settings)
        own = settings.for_model(checkpoint.name)
        return Frontend(checkpoint, own, read_tokenizer(checkpoint, own), open_family).model

    follower = Follower(topology, MlxDevice(settings))
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, lambda *_: follower.stop())
    follower.run(open_model)
