"""Finds the embedding or reranking model that a request names.

An ambiguous name is refused, because vectors from the wrong model would silently spoil a client's index.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Container

from tokenizers import Tokenizer

from mlxserve.config.settings import Settings
from mlxserve.core.encoders import ENCODER_TASKS, SUGGESTED_MODELS, TASK_NAMES, EncoderTask, purpose_of
from mlxserve.errors import MlxserveError, RequestError
from mlxserve.models import catalog
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.encoders.spec import EncoderSpec, read_encoder
from mlxserve.models.encoders.task import task_of
from mlxserve.models.fetch import fetch_default_encoder
from mlxserve.models.names import closest_names
from mlxserve.server.encoder_frontend import EncoderFrontend
from mlxserve.server.lookup import drop_unused, model_not_found, unaliased_name
from mlxserve.server.request_log import note_once

log = logging.getLogger(__name__)


class EncoderRegistry:
    def __init__(self, settings: Settings, read_tokenizer: Callable[[EncoderSpec], Tokenizer]) -> None:
        self._settings = settings
        self._read_tokenizer = read_tokenizer
        self._frontends: dict[str, EncoderFrontend] = {}
        self._opening = asyncio.Lock()
        self._defaults: dict[EncoderTask, str] = {}
        self._named_at_start: list[Checkpoint] = []
        """The default chat model, then the default encoders. They may be in folders that no scan finds."""

    def open_defaults(self, chat_model: Checkpoint) -> None:
        """This may download models, so it runs once at start-up, on a thread of its own."""
        self._named_at_start.append(chat_model)
        for task in ENCODER_TASKS:
            if checkpoint := fetch_default_encoder(task, self._settings):
                self._frontends[checkpoint.name] = self._open(checkpoint, task)
                self._defaults[task] = checkpoint.name
                self._named_at_start.append(checkpoint)

    async def checkpoints(self) -> list[Checkpoint]:
        found = await asyncio.to_thread(catalog.scan_encoders, self._settings)
        return [checkpoint for checkpoint, _ in found.values()]

    async def find(self, asked: str | None) -> tuple[Checkpoint, EncoderTask] | None:
        """The encoder with this name, if no other model matches it. This never falls back to a default."""
        name = unaliased_name(asked, self._settings)
        if name in ("", "default") or name == self._named_at_start[0].name:
            return None
        match await asyncio.to_thread(self._named, name):
            case [(checkpoint, task)] if task:
                return checkpoint, task
        return None

    async def frontend(self, asked: str | None, task: EncoderTask, in_use: Container[str]) -> EncoderFrontend:
        name = unaliased_name(asked, self._settings)
        if name in in_use and (known := self._frontends.get(name)) and known.model.spec.task == task:
            return known
        checkpoint = await asyncio.to_thread(self._choose, name, task)
        async with self._opening:
            known = self._frontends.get(checkpoint.name)
            if known and checkpoint.name in in_use:
                return known
            frontend = await asyncio.to_thread(self._open, checkpoint, task, known)
            drop_unused(self._frontends, in_use)
            self._frontends[checkpoint.name] = frontend
            return frontend

    def _choose(self, name: str, task: EncoderTask) -> Checkpoint:
        if name in ("", "default", self._settings.encoder_for(task)):
            return self._default(task)
        named = self._named(name)
        fitting = [checkpoint for checkpoint, its_task in named if its_task == task]
        if len(fitting) == 1:
            return fitting[0]
        if fitting:
            raise _ambiguous_name(
                f"{name} could be {' or '.join(each.name for each in fitting)}. Give the whole name."
            )
        if named:
            raise _wrong_route(*named[0], wanted=task)
        if "/" in name:
            raise self._not_found(f"There is no model {name[:200]} here.", task)
        default = self._default(task)
        note_once(f"{name[:100]!r} is not a model here, so it means {default.name}.")
        return default

    def _named(self, name: str) -> list[tuple[Checkpoint, EncoderTask | None]]:
        here: dict[str, Checkpoint] = {}
        for checkpoint in [*catalog.whole_checkpoints(self._settings, name), *self._named_at_start]:
            here.setdefault(checkpoint.name, checkpoint)
        return [(here[close], task_of(here[close], self._settings)) for close in closest_names(name, here)]

    def _default(self, task: EncoderTask) -> Checkpoint:
        if name := self._defaults.get(task):
            return self._named(name)[0][0]
        match self._on_disk(task):
            case []:
                raise self._not_found(f"This route needs {TASK_NAMES[task]}.", task)
            case [sole]:
                return sole
            case several:
                names = " or ".join(checkpoint.name for checkpoint in several)
                raise _ambiguous_name(
                    f"model must be {names}, unless the server has a default: see --{task}-model."
                )

    def _on_disk(self, task: EncoderTask) -> list[Checkpoint]:
        """The encoders for `task` that are on disk and that this server can run."""
        usable = []
        for checkpoint, its_task in catalog.scan_encoders(self._settings).values():
            with contextlib.suppress(MlxserveError):
                if its_task == task:
                    usable.append(read_encoder(checkpoint, task, self._settings).checkpoint)
        return usable

    def _not_found(self, problem: str, task: EncoderTask) -> RequestError:
        if names := ", ".join(checkpoint.name for checkpoint in self._on_disk(task)):
            advice = f"There is: {names}. `mlxserve pull` fetches others."
        else:
            advice = f"To get one, run: mlxserve pull {SUGGESTED_MODELS[task]}"
        return model_not_found(f"{problem} {advice}")

    def _open(
        self, checkpoint: Checkpoint, task: EncoderTask, known: EncoderFrontend | None = None
    ) -> EncoderFrontend:
        spec = read_encoder(checkpoint, task, self._settings)
        if known and known.model.spec == spec and known.model.spec.checkpoint.has_same_files(checkpoint):
            return known
        if spec.is_pooling_assumed:
            log.warning("%s has no 1_Pooling/config.json, so it is given mean pooling.", spec.name)
        return EncoderFrontend(spec, self._read_tokenizer(spec))


def not_for_chat(checkpoint: Checkpoint, task: EncoderTask) -> RequestError:
    message = f"{checkpoint.name} cannot chat or complete a text. It is {purpose_of(task)}."
    return RequestError(message, param="model", code="wrong_task")


def _wrong_route(checkpoint: Checkpoint, task: EncoderTask | None, *, wanted: EncoderTask) -> RequestError:
    message = f"{checkpoint.name} is not {TASK_NAMES[wanted]}."
    if task:
        message += f" It is {purpose_of(task)}."
    else:
        message += " It is a chat model, for /v1/chat/completions." if checkpoint.has_chat_template else ""
        message += (
            f" If its files are wrong about that, start the server with it as --{wanted}-model, "
            f'or write task = "{wanted}" in its section of the config file.'
        )
    return RequestError(message, param="model", code="wrong_task")


def _ambiguous_name(message: str) -> RequestError:
    return RequestError(message, param="model", code="ambiguous_model")
