"""From the name in a request to a model's tokenizer and template. The weights are the engine's affair."""

import asyncio
import logging
from collections.abc import Callable, Container
from typing import Any

from mlxserve.config.settings import Settings
from mlxserve.errors import MlxserveError, RequestError, first_line
from mlxserve.models import catalog
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.drafters import DrafterSpec
from mlxserve.models.drafters.choice import choose_drafter, has_a_published_drafter, how_to_get_one, with_mode
from mlxserve.models.drafters.fit import check_vocabulary
from mlxserve.models.fetch import fetch_default_model
from mlxserve.server.frontend import Frontend

log = logging.getLogger(__name__)

_MOST_UNUSED_TOKENIZERS = 2


class Registry:
    def __init__(
        self,
        settings: Settings,
        read_tokenizer: Callable[[Checkpoint, Settings], Any],
        can_load: Callable[[Checkpoint], bool],
    ) -> None:
        self._settings = settings
        self._read_tokenizer = read_tokenizer
        self._can_load = can_load
        self._frontends: dict[str, Frontend] = {}
        self._opening = asyncio.Lock()
        self.default: Checkpoint | None = None

    def open_default(self) -> Frontend:
        """May download, so it runs once, on a thread of its own."""
        self.default = fetch_default_model(self._settings)
        frontend = self._frontends[self.default.name] = self._open(self.default)
        return frontend

    async def checkpoints(self) -> list[Checkpoint]:
        found = await asyncio.to_thread(catalog.scan, self._settings, self._can_load)
        if not self.default:
            return list(found.values())
        return [self.default, *(other for other in found.values() if other.name != self.default.name)]

    async def frontend(self, asked: str | None, in_use: Container[str]) -> Frontend:
        name = self._resolve(asked)
        if name in in_use and name in self._frontends:
            return self._frontends[name]
        async with self._opening:
            known = self._frontends.get(name)
            if known and known.model.checkpoint.is_unchanged():
                return known
            checkpoint = await self._find(name)
            frontend = self._frontends[name] = await asyncio.to_thread(self._open, checkpoint)
            unused = [
                other for other in self._frontends if other not in in_use and other != self._resolve(None)
            ]
            for other in unused[:-_MOST_UNUSED_TOKENIZERS]:
                del self._frontends[other]
            return frontend

    def _resolve(self, asked: str | None) -> str:
        assert self.default
        name = (asked or "").removesuffix(":latest")
        for model, section in self._settings.per_model.items():
            if any(name == alias.removesuffix(":latest") for alias in section.get("aliases", ())):
                name = model
        return name if "/" in name and name != self._settings.model else self.default.name

    async def _find(self, name: str) -> Checkpoint:
        assert self.default
        if name == self.default.name:
            self.default = Checkpoint.read(name, self.default.folder)
            return self.default
        checkpoints = await self.checkpoints()
        if found := next((checkpoint for checkpoint in checkpoints if checkpoint.name == name), None):
            return found
        names = ", ".join(checkpoint.name for checkpoint in checkpoints)
        raise RequestError(
            f"There is no model {name[:200]} here. There is: {names}. `mlxserve pull` fetches others.",
            param="model",
            code="model_not_found",
            status=404,
        )

    def _open(self, checkpoint: Checkpoint) -> Frontend:
        is_default = self.default is not None and checkpoint.name == self.default.name
        settings = self._settings.for_model(checkpoint.name, is_default=is_default)
        try:
            tokenizer = self._read_tokenizer(checkpoint, settings)
            if drafter := self._drafter(checkpoint, settings, is_default):
                check_vocabulary(
                    drafter, checkpoint, tokenizer, lambda small: self._read_tokenizer(small, settings)
                )
            return Frontend(checkpoint, with_mode(settings, drafter), tokenizer, drafter)
        except MlxserveError:
            raise
        except Exception as error:
            raise MlxserveError(f"Cannot load {checkpoint.name}: {first_line(error)}") from error

    def _drafter(self, checkpoint: Checkpoint, settings: Settings, is_default: bool) -> DrafterSpec | None:
        is_starting = not self._frontends  # a request never downloads
        drafter = choose_drafter(checkpoint, settings, is_default=is_default, may_download=is_starting)
        if not drafter and settings.wants_drafter and has_a_published_drafter(checkpoint):
            log.info("%s has no drafter. %s", checkpoint.name, how_to_get_one(checkpoint))
        return drafter
