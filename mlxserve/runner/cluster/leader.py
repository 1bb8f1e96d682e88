"""Rank 0's device, runner and cache. The engine sees one machine, and every rank does what it asks."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlxserve.cache.prompt_cache import Awaited, PromptCache
from mlxserve.config.cluster import Topology, check_features
from mlxserve.core.request import Json, Sampling, ToolUse
from mlxserve.engine.commands import RankStatus
from mlxserve.engine.device import EncoderRunner, PendingStep
from mlxserve.engine.encode import EncoderModel
from mlxserve.engine.generate.request import GenerationRequest, LanguageModel
from mlxserve.engine.generate.step import Abilities, CacheHit, Draw, Step, StepResult
from mlxserve.errors import EngineFailure, MlxserveError, RequestError, first_line
from mlxserve.models.spec import OpenModel
from mlxserve.runner.cluster import messages
from mlxserve.runner.cluster.agreement import ShareFacts, combine, common_abilities
from mlxserve.runner.cluster.followers import Followers
from mlxserve.runner.cluster.joining import identity_of
from mlxserve.runner.cluster.rank import Rank
from mlxserve.runner.cluster.sharding import Method
from mlxserve.runner.device import MlxDevice
from mlxserve.system import macos

log = logging.getLogger(__name__)

_SECONDS_TO_LEARN_THE_CAUSE = 2.0
_SECONDS_IN_A_WAIT = 0.05


class ClusterDevice:
    def __init__(
        self, local: MlxDevice, topology: Topology, on_failure: Callable[[MlxserveError], None]
    ) -> None:
        self._local, self._topology = local, topology
        self.followers = Followers(topology, on_failure)
        self.cache = ClusterCache(local.cache, self)
        self.capacity = local.capacity
        self._shares: list[ShareFacts] = []
        self._spec: LanguageModel | None = None
        self._rank: Rank | None = None

    @property
    def active_bytes(self) -> int:
        return self._local.active_bytes

    @property
    def rank(self) -> Rank:
        assert self._rank
        return self._rank

    def join(self, spec: LanguageModel) -> None:
        """Waits for the other ranks, so it runs on a thread of its own."""
        check_features(spec.settings)
        log.info("With --shard, the disk cache, a model's own drafter, pictures and other models are off.")
        self._spec, self._rank = spec, Rank(self._topology, self._local, spec)
        self.followers.wait_for_all(identity_of(spec.checkpoint, self._topology))

    def ranks(self) -> list[RankStatus]:
        """The status of each rank. Any thread may call this."""
        followers = list(self.followers.by_rank.values())
        used = [self.active_bytes, *(follower.memory_bytes for follower in followers)]
        return [
            RankStatus(rank, share.description, memory_bytes, share.capacity)
            for rank, (share, memory_bytes) in enumerate(zip(self._shares, used, strict=False))
        ]

    def open(self, model: LanguageModel) -> "ClusterRunner":
        assert self._spec
        if model.name != self._spec.name:
            raise self._only_one_model(model.name)
        if model.key != self._spec.key:
            message = (
                f"The files of {model.name} have changed. Update them on every Mac, and restart the ranks."
            )
            raise RequestError(message, param="model", code="unavailable", status=503)
        capacities = (self._local.capacity, *(each.capacity for each in self.followers.by_rank.values()))
        order = messages.Open(self._methods(model), capacities, _settings_for_all(model))
        with self.ending_on_failure():
            self.followers.send(order)
            own = self.rank.open(order)
            others = [each.facts for each in self.followers.answers() if isinstance(each, messages.Opened)]
            self._shares = [own, *others]
        facts = combine(self._shares)
        self.capacity = facts.capacity
        self.order(messages.Adopt(facts))
        return ClusterRunner(self, facts)

    def make_room_for(self, model: LanguageModel, all_weight_bytes: int) -> None:
        self.order(messages.Load())

    def reclaim(self, model: OpenModel, all_weight_bytes: int) -> None:
        self.order(messages.Reclaim())

    def open_encoder(self, model: EncoderModel) -> EncoderRunner:
        raise self._only_one_model(model.name)

    def wake(self) -> None:
        self._local.wake()

    def rest(self) -> None:
        if self._shares:  # until then the ranks are still joining
            self.order(messages.Rest())

    def close(self) -> None:
        if not self.followers.failure:  # or MLX would wait for the lost rank
            self._local.close()

    def order(self, order: messages.PlainOrder) -> None:
        with self.ending_on_failure():
            self.followers.send(order)
            self.rank.handle(order)

    @contextlib.contextmanager
    def ending_on_failure(self) -> Iterator[None]:
        """Any error ends the cluster: the ranks are out of step, so MLX's next collective would hang."""
        try:
            yield
        except Exception as error:
            # MLX's error does not say which rank was lost, so wait briefly for our own link to find out.
            self.followers.has_failed.wait(_SECONDS_TO_LEARN_THE_CAUSE)
            failure = EngineFailure(f"Rank 0 has failed: {first_line(error)}")
            raise self.followers.fail(error if isinstance(error, MlxserveError) else failure) from error

    def _methods(self, model: LanguageModel) -> tuple[Method, ...]:
        if (asked := model.settings.shard) in ("pipeline", "tensor"):
            return (asked,)
        return ("tensor", "pipeline") if self._topology.backend == "jaccl" else ("pipeline", "tensor")

    def _only_one_model(self, name: str) -> RequestError:
        assert self._spec
        message = f"With --shard this server runs only {self._spec.name}, and so not {name}."
        return RequestError(message, param="model", code="unsupported_model")


class ClusterRunner:
    def __init__(self, device: ClusterDevice, facts: ShareFacts) -> None:
        self._device, self._rank = device, device.rank
        self.sizes = facts.sizes
        self._own_abilities: Abilities | None = None

    def load_slice(self) -> Abilities | None:
        followers = self._device.followers
        with self._device.ending_on_failure():
            self._own_abilities = self._own_abilities or self._rank.runner.load_slice()
            if not self._own_abilities:
                return None
            if not followers.have_answered:
                followers.has_failed.wait(_SECONDS_IN_A_WAIT)
                return None
            others = [each.abilities for each in followers.answers() if isinstance(each, messages.Loaded)]
        abilities = common_abilities([self._own_abilities, *others])
        self._device.order(messages.Connect(abilities))
        return abilities

    def execute(self, step: Step, is_called_off: Callable[[], bool]) -> PendingStep:
        try:
            with self._device.ending_on_failure():
                self._device.followers.send(messages.Run(_for_followers(step), self._rank.checksum))
                return _Done(self._rank.runner.execute(step).result())
        except MlxserveError as error:
            raise RequestError(str(error), code="unavailable", status=503) from None

    def take_restored(self) -> dict[str, CacheHit | Exception]:
        return self._rank.runner.take_restored()

    def cached_length(self, request: GenerationRequest) -> int:
        return self._rank.runner.cached_length(request)

    def is_worth_prewarming(self, request: GenerationRequest, room: int) -> bool:
        return self._rank.runner.is_worth_prewarming(request, room)

    def drop_tower(self) -> None:
        """A cluster never loads a vision tower."""

    def recover(self, error: Exception) -> None:
        raise self._device.followers.failure or error


class _Done(NamedTuple):
    value: StepResult

    def result(self) -> StepResult:
        return self.value


class ClusterCache:
    """Each rank has a prompt cache for its own layers. Given the same calls, they keep the same tokens."""

    def __init__(self, own: PromptCache, device: ClusterDevice) -> None:
        self._own, self._device = own, device

    @property
    def size(self) -> int:
        return self._own.size

    @property
    def held_bytes(self) -> int:
        return self._own.held_bytes

    @property
    def is_busy(self) -> bool:
        return self._own.is_busy

    def clear(self) -> None:
        if self._own.size:
            self._device.order(messages.Clear())

    def shrink(self, room: int) -> None:
        if self._own.size:
            self._device.order(messages.Shrink(room))

    def advance(self, room: int, awaited: Awaited) -> bool:
        """Rank 0 advances before it sends the order, so that it sends the awaited prompts only if needed.

        They are long, and the cache asks for them only when it evicts something.
        """
        if not self._own.is_busy:
            return False
        consulted: list[tuple[str, np.ndarray]] = []

        @functools.cache
        def remembered() -> list[tuple[str, np.ndarray]]:
            consulted.extend(awaited())
            return consulted

        with self._device.ending_on_failure():
            self._own.advance(room, remembered)
            prompts = tuple(tuple(keys.tolist()) for _, keys in consulted)
            self._device.followers.send(messages.Advance(room, prompts))
        return True

    def save_slice(self, unloading: str | None = None) -> bool:
        """There is no disk cache."""
        return False


def _settings_for_all(model: LanguageModel) -> Json:
    """Settle the dtype here: on a CPU, each rank would otherwise choose one by its own memory."""
    settings = model.settings
    dtype = "float32" if settings.dtype == "auto" and not macos.runs_on_gpu() else settings.dtype
    return {"dtype": dtype, "kv_bits": settings.kv_bits, "cache_size": settings.cache_size}


def _for_followers(step: Step) -> Step:
    """The followers' draws are thrown away, so they are sent nothing that steers sampling."""
    restores = [replace(restore, request=_without_steering(restore.request)) for restore in step.restores]
    return replace(step, restores=restores, draws=[Draw(draw.id) for draw in step.draws])


def _without_steering(request: GenerationRequest) -> GenerationRequest:
    return replace(
        request, prompt=(), sampling=Sampling(), top_logprobs=None, stops=(), tool_use=ToolUse(), grammar=None
    )
