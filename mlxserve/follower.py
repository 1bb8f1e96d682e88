"""Wires up a rank that serves no HTTP, and runs it until a signal arrives or rank 0 tells it to stop."""

import signal

from mlxserve.config.cluster import Topology
from mlxserve.config.settings import Settings
from mlxserve.engine.generate.request import LanguageModel
from mlxserve.models.fetch import fetch_default
from mlxserve.models.table import ModelTable
from mlxserve.server.frontend import Frontend
from mlxserve.system import host


def follow(settings: Settings, topology: Topology) -> None:
    host.load_fast_blas()
    # These import MLX, which must come after the BLAS library that it should use is loaded.
    from mlxserve.runner.cluster.follower import Follower
    from mlxserve.runner.device import MlxDevice
    from mlxserve.runner.loading import obstacle_to_loading, read_tokenizer
    from mlxserve.runner.vision.families import open_family

    def open_model() -> LanguageModel:
        spec = fetch_default(ModelTable(settings, obstacle_to_loading))
        return Frontend(spec, read_tokenizer(spec.checkpoint, spec.settings), open_family).model

    follower = Follower(topology, MlxDevice(settings))
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, lambda *_: follower.stop())
    follower.run(open_model)
