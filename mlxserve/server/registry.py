"""Finds the model that a request names, and opens its tokenizer and template. The engine loads weights."""

import asyncio
import logging
from collections.abc import Callable, Container
from typing import Any

from mlxserve.config.settings import Settings
from mlxserve.errors import MlxserveError, RequestError, first_line
from mlxserve.models import catalog, hub
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.config_check import check_config
from mlxserve.models.context import context_length
from mlxserve.models.drafters import DrafterSpec
from mlxserve.models.drafters.choice import choose_drafter, has_a_published_drafter, how_to_get_one, with_mode
from mlxserve.models.drafters.fit import check_vocabulary
from mlxserve.models.fetch import fetch_default_model
from mlxserve.models.names import closest_names
from mlxserve.server.encoders.registry import EncoderRegistry, not_for_chat
from mlxserve.server.frontend import Frontend, OpenProcessor
from mlxserve.server.lookup import drop_unused, model_not_found, unaliased_name
from mlxserve.server.request_log import note_once

log = logging.getLogger(__name__)


class Registry:
    def __init__(
        self,
        settings: Settings,
        read_tokenizer: Callable[[Checkpoint, Settings], Any],
        can_load: Callable[[Checkpoint], bool],
        open_processor: OpenProcessor,
        encoders: EncoderRegistry,
    ) -> None:
        self._settings = settings
        self.encoders = encoders
        self._read_tokenizer = read_tokenizer
        self._can_load = can_load
        self._open_processor = open_processor
        self._frontends: dict[str, Frontend] = {}
        self._opening = asyncio.Lock()
        self.default: Checkpoint | None = None

    def open_default(self) -> Frontend:
        """This may download the model, so it runs once at start-up, on a thread of its own."""
        catalog.warn_of_missing_folders(self._settings)
        self.default = fetch_default_model(self._settings)
        catalog.warn_of_unused_sections(self._settings, self.default)
        frontend = self._frontends[self.default.name] = self._open(self.default)
        self.encoders.open_defaults(self.default)
        return frontend

    async def checkpoints(self) -> list[Checkpoint]:
        found = await asyncio.to_thread(catalog.scan, self._settings, self._can_load)
        if not self.default:
            return list(found.values())
        return [self.default, *(other for other in found.values() if other.name != self.default.name)]

    @property
    def default_name(self) -> str:
        return self.default.name if self.default else self._settings.model

    def settings_for(self, name: str) -> Settings:
        return self._settings.for_model(name, is_default=name == self.default_name)

    def forget_turns(self) -> None:
        for frontend in self._frontends.values():
            frontend.turn_store.clear()

    async def resolve(self, asked: str | None) -> str:
        """The name of the model that a request means."""
        name = unaliased_name(asked, self._settings)
        if name in ("", "default", self._settings.model):
            return self.default_name
        if name in self._frontends:
            return name
        on_disk = await asyncio.to_thread(catalog.scan, self._settings, self._can_load, named=name)
        close = closest_names(name, [self.default_name, *on_disk])
        if len(close) == 1:
            return close[0]
        if not close and (encoder := await self.encoders.find(name)):
            raise not_for_chat(*encoder)
        if "/" in name:
            raise await self._not_found(name)
        problem = f"could be {' or '.join(close)}" if close else "is not a model here"
        note_once(f"{name[:100]!r} {problem}, so it means the default model, {self.default_name}.")
        return self.default_name

    async def frontend(self, asked: str | None, in_use: Container[str]) -> Frontend:
        name = await self.resolve(asked)
        if name in in_use and name in self._frontends:
            return self._frontends[name]
        async with self._opening:
            checkpoint, known = await self._find(name), self._frontends.get(name)
            if known and known.model.checkpoint.has_same_files(checkpoint):
                return known
            frontend = self._frontends[name] = await asyncio.to_thread(self._open, checkpoint)
            drop_unused(self._frontends, in_use, keep=self.default_name)
            return frontend

    async def _find(self, name: str) -> Checkpoint:
        """The model's files as they are now: `pull` may have updated it."""
        assert self.default
        if name == self.default.name:
            self.default = await asyncio.to_thread(_read_again, self.default)
            return self.default
        on_disk = await asyncio.to_thread(catalog.scan, self._settings, self._can_load, named=name)
        if name not in on_disk:
            raise await self._not_found(name)
        return on_disk[name]

    async def _not_found(self, name: str) -> RequestError:
        names = ", ".join(checkpoint.name for checkpoint in await self.checkpoints())
        return model_not_found(
            f"There is no model {name[:200]} here. There is: {names}. `mlxserve pull` fetches others."
        )

    def _open(self, checkpoint: Checkpoint) -> Frontend:
        is_default, settings = checkpoint.name == self.default_name, self.settings_for(checkpoint.name)
        check_config(checkpoint)
        if (context := context_length(checkpoint, settings)) < (settings.context_size or 0):
            log.warning("%s has a context of %d tokens, less than --context-size.", checkpoint.name, context)
        try:
            tokenizer = self._read_tokenizer(checkpoint, settings)
            if drafter := self._drafter(checkpoint, settings, is_default):
                check_vocabulary(
                    drafter, checkpoint, tokenizer, lambda small: self._read_tokenizer(small, settings)
                )
            return Frontend(
                checkpoint, with_mode(settings, drafter), tokenizer, self._open_processor, drafter
            )
        except MlxserveError:
            raise
        except Exception as error:
            raise MlxserveError(f"Cannot load {checkpoint.name}: {first_line(error)}") from error

    def _drafter(self, checkpoint: Checkpoint, settings: Settings, is_default: bool) -> DrafterSpec | None:
        # A drafter is downloaded only at start-up, never because of a request.
        is_starting = not self._frontends
        drafter = choose_drafter(checkpoint, settings, is_default=is_default, may_download=is_starting)
        if not drafter and settings.wants_drafter and has_a_published_drafter(checkpoint):
            log.info("%s has no drafter. %s", checkpoint.name, how_to_get_one(checkpoint))
        return drafter


def _read_again(default: Checkpoint) -> Checkpoint:
    if not hub.revision_of(default):
        return Checkpoint.read(default.name, default.folder)
    if found := hub.find_local(default.name, as_hub_id=True):
        return found
    raise model_not_found(f"The default model has been deleted. Fetch it with: mlxserve pull {default.name}")
