"""The machine as the engine sees it: its memory, its models, and whether it may sleep."""

import mlx.core as mx

from mlxserve.engine.request import ModelSpec
from mlxserve.runner import memory
from mlxserve.runner.runner import ModelRunner
from mlxserve.system import macos


class MlxDevice:
    def __init__(self) -> None:
        self.awake = macos.KeepAwake()

    @property
    def capacity(self) -> int:
        return memory.capacity()

    @property
    def active_bytes(self) -> int:
        return mx.get_active_memory()

    def open(self, model: ModelSpec) -> ModelRunner:
        return ModelRunner(model)

    def make_room_for(self, model: ModelSpec, all_weight_bytes: int) -> None:
        memory.cap_buffer_pool(streaming=model.settings.stream_experts)
        if model.settings.wired_memory:
            macos.wire(all_weight_bytes)

    def reclaim(self, model: ModelSpec, all_weight_bytes: int) -> None:
        memory.release(collect=True)
        if model.settings.wired_memory:
            macos.wire(all_weight_bytes)

    def wake(self) -> None:
        self.awake.hold()

    def rest(self) -> None:
        self.awake.release()
        memory.release()

    def close(self) -> None:
        self.awake.release()
        mx.clear_streams()  # left to the thread's own teardown, this can abort an exiting process
