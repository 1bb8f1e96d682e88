"""The models on this disk. A request can choose among them, but never download or name a path."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

from mlxserve.config.settings import Settings
from mlxserve.core.encoders import ENCODER_TASKS, EncoderTask
from mlxserve.errors import MlxserveError
from mlxserve.models import hub_cache
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.drafters.formats import drafter_format
from mlxserve.models.encoders.spec import max_tokens, why_unsupported
from mlxserve.models.encoders.task import task_of
from mlxserve.models.hub import find_local, obtain
from mlxserve.models.names import closest_names, may_stand_for

log = logging.getLogger(__name__)

_LAYOUTS = ("*/*/config.json", "*/config.json", "config.json")


def scan(
    settings: Settings, can_load: Callable[[Checkpoint], bool], *, named: str | None = None
) -> dict[str, Checkpoint]:
    """The chat models on this disk. With `named`, only those that this name may stand for are read."""
    found: dict[str, Checkpoint] = {}
    for checkpoint in whole_checkpoints(settings, named):
        with contextlib.suppress(MlxserveError):
            if checkpoint.name not in found and _is_chat_model(checkpoint, settings) and can_load(checkpoint):
                found[checkpoint.name] = checkpoint
    return dict(sorted(found.items()))


def scan_encoders(settings: Settings) -> dict[str, tuple[Checkpoint, EncoderTask]]:
    """The embedding and reranking models of the kinds that can run."""
    named = filter(None, (_located_encoder(task, settings) for task in ENCODER_TASKS))
    found: dict[str, tuple[Checkpoint, EncoderTask]] = {}
    for checkpoint in [*named, *whole_checkpoints(settings, None)]:
        with contextlib.suppress(MlxserveError):
            if (task := task_of(checkpoint, settings)) and not why_unsupported(checkpoint, task):
                max_tokens(checkpoint)  # listings give it, and must not fail for one broken file
                found.setdefault(checkpoint.name, (checkpoint, task))
    return dict(sorted(found.items()))


def locate(model: str, settings: Settings) -> Checkpoint | None:
    """Find a model that the user named. Returns None for a hub id that is not downloaded."""
    model = full_name(model, settings)
    return _in_models_dir(model, settings) or find_local(model)


def fetch(model: str, settings: Settings) -> Checkpoint:
    model = full_name(model, settings)
    if checkpoint := _in_models_dir(model, settings):
        return checkpoint
    return obtain(model, with_code=settings.for_model(model).trust_remote_code)


def full_name(model: str, settings: Settings) -> str:
    """The name of the model on this disk that `model` stands for, or else `model` itself."""
    if Path(model).expanduser().exists():
        return model
    names = closest_names(model, (checkpoint.name for checkpoint in whole_checkpoints(settings, model)))
    if len(names) > 1:
        raise MlxserveError(f"{model} could be {' or '.join(sorted(names))}. Give the whole name.")
    return names[0] if names else model


def warn_of_missing_folders(settings: Settings) -> None:
    for root in settings.models_dir:
        if not root.is_dir():
            log.warning("--models-dir %s is not a folder. If it is on another disk, is that mounted?", root)


def warn_of_unused_sections(settings: Settings, default: Checkpoint) -> None:
    for section in settings.per_model:
        if section in (settings.model, default.name):
            continue
        here = [default.name, *(checkpoint.name for checkpoint in whole_checkpoints(settings, section))]
        if section not in (close := closest_names(section, here)):
            advice = f"Did you mean {close[0]}?" if close else "`mlxserve list` shows the names."
            log.warning(
                "The config file has a section for %s, which is not a model here. %s", section, advice
            )


def whole_checkpoints(settings: Settings, named: str | None) -> Iterator[Checkpoint]:
    for name, folder in _candidates(settings):
        if named is None or may_stand_for(named, name):
            try:
                checkpoint = Checkpoint.read(name, folder) if folder else find_local(name, as_hub_id=True)
            except (MlxserveError, OSError, ValueError):
                continue
            if checkpoint:
                yield checkpoint


def _is_chat_model(checkpoint: Checkpoint, settings: Settings) -> bool:
    """Some drafters and encoders ship a chat model's template."""
    is_other = drafter_format(checkpoint.config) or task_of(checkpoint, settings)
    return checkpoint.has_chat_template and not is_other


def _located_encoder(task: EncoderTask, settings: Settings) -> Checkpoint | None:
    """The encoder that the settings name, which may be a folder that no scan would find."""
    name = settings.encoder_for(task)
    try:
        return locate(name, settings) if name else None
    except MlxserveError:
        return None


def _in_models_dir(model: str, settings: Settings) -> Checkpoint | None:
    """A model in a models folder keeps the name that it has there, or it would be listed and loaded twice."""
    for name, folder in _candidates(settings):
        if folder and (name == model or folder.resolve() == Path(model).expanduser().resolve()):
            return Checkpoint.read(name, folder)
    return None


def _candidates(settings: Settings) -> Iterator[tuple[str, Path | None]]:
    for layout in _LAYOUTS:
        for root in settings.models_dir:
            for config in root.glob(layout):
                folder = config.parent
                yield root.name if folder == root else folder.relative_to(root).as_posix(), folder
    for name in hub_cache.repository_names():
        yield name, None
