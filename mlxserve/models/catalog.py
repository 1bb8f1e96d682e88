"""The chat models on this disk. A request can choose among them, but never download or name a path."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import huggingface_hub.constants

from mlxserve.config.settings import Settings
from mlxserve.errors import MlxserveError
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.drafters.formats import drafter_format
from mlxserve.models.hub import find_local, obtain


def scan(settings: Settings, can_load: Callable[[Checkpoint], bool]) -> dict[str, Checkpoint]:
    found: dict[str, Checkpoint] = {}
    for name, folder in _candidates(settings):
        with contextlib.suppress(MlxserveError, OSError, ValueError):
            checkpoint = Checkpoint.read(name, folder) if folder else find_local(name, as_hub_id=True)
            if checkpoint and name not in found and _is_chat_model(checkpoint) and can_load(checkpoint):
                found[name] = checkpoint
    return dict(sorted(found.items()))


def locate(model: str, settings: Settings) -> Checkpoint | None:
    """A model that the user named. None is a hub id that is not downloaded."""
    return _in_models_dir(model, settings) or find_local(model)


def fetch(model: str, settings: Settings) -> Checkpoint:
    return _in_models_dir(model, settings) or obtain(
        model, with_code=settings.for_model(model).trust_remote_code
    )


def _is_chat_model(checkpoint: Checkpoint) -> bool:
    """Some drafters ship their target's template."""
    return checkpoint.has_chat_template and not drafter_format(checkpoint.config)


def _in_models_dir(model: str, settings: Settings) -> Checkpoint | None:
    """One in a models folder keeps the name that it has there, or it would be listed and loaded twice."""
    for name, folder in _candidates(settings):
        if folder and (name == model or folder.resolve() == Path(model).expanduser().resolve()):
            return Checkpoint.read(name, folder)
    return None


def _candidates(settings: Settings) -> Iterator[tuple[str, Path | None]]:
    for root in settings.models_dir:
        for config in root.glob("*/*/config.json"):
            yield config.parent.relative_to(root).as_posix(), config.parent
    for folder in Path(huggingface_hub.constants.HF_HUB_CACHE).glob("models--*--*"):
        yield folder.name.removeprefix("models--").replace("--", "/", 1), None
