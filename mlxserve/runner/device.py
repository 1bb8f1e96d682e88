"""The machine as the engine sees it: its memory, its models, and whether it may sleep."""

import logging
from weakref import WeakValueDictionary

import mlx.core as mx

from mlxserve.cache.index import DiskIndex
from mlxserve.cache.prompt_cache import PromptCache
from mlxserve.config.settings import Settings
from mlxserve.engine.encode import EncoderModel
from mlxserve.engine.generate.request import LanguageModel
from mlxserve.engine.reservations import slack_bytes
from mlxserve.models.spec import OpenModel
from mlxserve.runner import memory
from mlxserve.runner.encoders.runner import MlxEncoder
from mlxserve.runner.runner import ModelRunner
from mlxserve.runner.share import Share
from mlxserve.system import macos
from mlxserve.system.host import format_bytes

log = logging.getLogger(__name__)


class MlxDevice:
    def __init__(self, settings: Settings) -> None:
        self.awake = macos.KeepAwake()
        self.cache = PromptCache()
        self.capacity = memory.capacity(settings)
        self._weight_bytes = 0
        self._runners = WeakValueDictionary[str, ModelRunner]()
        self._disk_index = DiskIndex(settings.cache_root, settings.disk_cache_size)
        if (settings.memory_limit or 0) > self.capacity:
            log.warning(
                "--memory-limit is more than the %s that can be used here.", format_bytes(self.capacity)
            )

    @property
    def active_bytes(self) -> int:
        return mx.get_active_memory()

    def open(self, model: LanguageModel, share: Share | None = None) -> ModelRunner:
        runner = self._runners[model.key] = ModelRunner(model, self.cache, self._disk_index, share)
        return runner

    def make_room_for(self, model: LanguageModel, all_weight_bytes: int) -> None:
        pool = slack_bytes(self.capacity, all_weight_bytes)
        streaming = any(runner.model.experts for runner in self._runners.values())
        memory.limit_allocator(self.capacity, pool, streaming=streaming)
        self._adjust_to_weights(model, all_weight_bytes)

    def reclaim(self, model: OpenModel, all_weight_bytes: int) -> None:
        self.cache.remove_model(model.key)
        memory.release(collect=True)
        memory.check_device()
        self._adjust_to_weights(model, all_weight_bytes)

    def open_encoder(self, model: EncoderModel) -> MlxEncoder:
        return MlxEncoder(model)

    def wake(self) -> None:
        self.awake.hold()

    def rest(self) -> None:
        self.awake.release()
        memory.release()

    def close(self) -> None:
        self.awake.release()
        mx.clear_streams()  # leaving them to the thread's teardown can abort an exiting process

    def _adjust_to_weights(self, model: OpenModel, all_weight_bytes: int) -> None:
        self.cache.default_limit = memory.default_cache_size(self.capacity, all_weight_bytes)
        if model.settings.wired_memory:
            half_read = sum(each.sizes.weight_bytes for each in self._runners.values() if each.is_loading)
            macos.wire(all_weight_bytes, half_read + max(0, all_weight_bytes - self._weight_bytes))
        self._weight_bytes = all_weight_bytes
