"""Opens the model that a request names: its tokenizer and template. The engine loads the weights."""

import asyncio
import logging
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from tokenizers import Tokenizer

from mlxserve.config.settings import Settings
from mlxserve.core.encoders import Task
from mlxserve.engine.commands import LoadedModel
from mlxserve.errors import FilesChanged, MlxserveError, RequestError, first_line
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.config_check import check_config
from mlxserve.models.drafters import DrafterSpec
from mlxserve.models.drafters.choice import choose_drafter, has_a_published_drafter, how_to_get_one, with_mode
from mlxserve.models.drafters.fit import check_vocabulary
from mlxserve.models.encoders.spec import EncoderSpec
from mlxserve.models.fetch import fetch_default
from mlxserve.models.names import Entry
from mlxserve.models.spec import ModelSpec, OpenModel
from mlxserve.models.table import DEFAULT_TASKS, ModelTable
from mlxserve.server.encoder_frontend import EncoderFrontend
from mlxserve.server.frontend import Frontend, OpenProcessor, files_of

log = logging.getLogger(__name__)

AnyFrontend = Frontend | EncoderFrontend

_MOST_UNUSED_FRONTENDS = 4


class Registry:
    def __init__(
        self,
        table: ModelTable,
        read_tokenizer: Callable[[Checkpoint, Settings], Any],
        read_encoder_tokenizer: Callable[[EncoderSpec], Tokenizer],
        open_processor: OpenProcessor,
    ) -> None:
        """The three functions are the runner's, since they import MLX."""
        self.table = table
        self.frontends: dict[str, AnyFrontend] = {}
        self.loaded: Mapping[str, LoadedModel] = {}
        """What the engine has in memory."""
        self.in_use: Callable[[], Iterable[str]] = tuple
        """The models that requests hold."""
        self._read_tokenizer, self._read_encoder_tokenizer = read_tokenizer, read_encoder_tokenizer
        self._open_processor = open_processor
        self._opening = asyncio.Lock()
        self._replaced: dict[str, AnyFrontend] = {}
        """The frontend of each loaded model whose files have changed, until the new ones have loaded."""

    def open_defaults(self) -> Frontend:
        """This may download models, so it runs once at start-up, on a thread of its own."""
        table = self.table
        specs = [fetch_default(table, task) for task in DEFAULT_TASKS if table.settings.model_for(task)]
        table.warn_of_unused_settings()
        self.frontends = {
            spec.name: self._open(spec, self._drafter(spec, may_download=True)) for spec in specs
        }
        default = self.frontends[table.default_name]
        assert isinstance(default, Frontend)
        return default

    async def resolve(self, asked: str | None, task: Task | None) -> Entry:
        return await asyncio.to_thread(self.table.resolve, asked, task, self._loaded_specs())

    async def entries(self) -> list[Entry]:
        """The names that a request can use."""
        entries = await asyncio.to_thread(self.table.entries, self._loaded_specs())
        usable = [entry for entry in entries if isinstance(entry, Entry)]
        is_sharded, default = self.table.settings.shard, self.table.default_name
        return [entry for entry in usable if not is_sharded or entry.model.name == default]

    async def frontend(
        self, spec: ModelSpec, *, reads_files: bool = False, reloads: bool = False
    ) -> AnyFrontend:
        """A loaded model serves as it is, unless it is outdated or `reloads`."""
        known, loaded = self.frontends.get(spec.name), self.loaded.get(spec.name)
        if known and loaded and known.model.key == loaded.model.key and not reloads:
            self._replaced.pop(spec.name, None)
            needs_files = reads_files or loaded.abilities.streams_experts
            if not await asyncio.to_thread(_is_outdated, loaded.model, needs_files=needs_files):
                return known
        async with self._opening:
            frontend = self.frontends[spec.name] = await asyncio.to_thread(self._open_as_it_is_now, spec.name)
        if known and loaded and known.model.key == loaded.model.key != frontend.model.key:
            self._replaced[spec.name] = known
        self._drop_unused(spec.name)
        if (frontend.model.spec.encoder or spec.encoder) and frontend.model.spec.task != spec.task:
            raise FilesChanged(spec.checkpoint.folder)
        return frontend

    def keep_what_is_loaded(self, name: str) -> None:
        """After a failure: if new files could not be loaded, the model that is in memory goes on serving."""
        replaced, loaded = self._replaced.pop(name, None), self.loaded.get(name)
        if replaced and loaded and replaced.model.key == loaded.model.key:
            self.frontends[name] = replaced

    def _drop_unused(self, newest: str) -> None:
        """Each frontend holds a tokenizer in memory, so only the newest few unused ones are kept."""
        needed = (self.table.default_name, *self.loaded, *self.in_use())
        unused = [name for name in self.frontends if name not in (*needed, newest)]
        for name in unused[:-_MOST_UNUSED_FRONTENDS]:
            del self.frontends[name]

    def forget_turns(self) -> None:
        for frontend in self.frontends.values():
            if isinstance(frontend, Frontend):
                frontend.turn_store.clear()

    def _loaded_specs(self) -> dict[str, ModelSpec]:
        return {name: each.model.spec for name, each in self.loaded.items()}

    def _open_as_it_is_now(self, name: str) -> AnyFrontend:
        spec, known = self.table.spec_of(name), self.frontends.get(name)
        drafter = self._drafter(spec)
        return known if known and known.model.files == files_of(spec, drafter) else self._open(spec, drafter)

    def _drafter(self, spec: ModelSpec, *, may_download: bool = False) -> DrafterSpec | None:
        if spec.encoder:
            return None
        is_default = spec.name == self.table.default_name
        return choose_drafter(
            spec.checkpoint, spec.settings, is_default=is_default, may_download=may_download
        )

    def _open(self, spec: ModelSpec, drafter: DrafterSpec | None) -> AnyFrontend:
        try:
            with files_of(spec, drafter).reading():
                return (
                    self._open_encoder(spec, spec.encoder)
                    if spec.encoder
                    else self._open_language_model(spec, drafter)
                )
        except MlxserveError:
            raise
        except Exception as error:
            raise MlxserveError(f"Cannot load {spec.name}: {first_line(error)}") from error

    def _open_encoder(self, spec: ModelSpec, encoder: EncoderSpec) -> EncoderFrontend:
        return EncoderFrontend(spec, self._read_encoder_tokenizer(encoder))

    def _open_language_model(self, spec: ModelSpec, drafter: DrafterSpec | None) -> Frontend:
        checkpoint, settings = spec.checkpoint, spec.settings
        check_config(checkpoint)
        if spec.context_length < (settings.context_size or 0):
            log.warning(
                "%s has a context of %d tokens, less than --context-size.", spec.name, spec.context_length
            )
        tokenizer = self._read_tokenizer(checkpoint, settings)
        if drafter:
            check_vocabulary(
                drafter, checkpoint, tokenizer, lambda small: self._read_tokenizer(small, settings)
            )
        elif settings.wants_drafter and has_a_published_drafter(checkpoint):
            log.info("%s has no drafter. %s", spec.name, how_to_get_one(checkpoint))
        spec = replace(spec, settings=with_mode(settings, drafter))
        return Frontend(spec, tokenizer, self._open_processor, drafter)


def _is_outdated(model: OpenModel, *, needs_files: bool) -> bool:
    """Whether it must go back to files that have changed, or may have been loaded in the middle of a copy."""
    if needs_files:
        return model.files.first_changed() is not None
    shards = model.checkpoint.weight_files
    if len(shards) == 1 or model.settings.shard:  # ranks cannot load again
        return False
    rewritten = list(map(model.files.is_rewritten, shards))
    if any(rewritten) and not all(rewritten):
        # The shards in memory or those on disk may be a mixture of two models, and nothing says which.
        message = (
            f"Only some of the shards in {model.checkpoint.folder} have changed. Let the copy finish, or if "
            f"the folder is whole, run: mlxserve load {shlex.quote(model.name)}"
        )
        raise RequestError(message, param="model", code="model_changed", status=503)
    return all(rewritten)
