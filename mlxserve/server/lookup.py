"""What the registries of chat models and of encoders both need to look a model up."""

from collections.abc import Container
from typing import Any

from mlxserve.config.settings import Settings
from mlxserve.errors import RequestError
from mlxserve.models.names import without_tag

_MOST_UNUSED_FRONTENDS = 2


def unaliased_name(asked: str | None, settings: Settings) -> str:
    name = without_tag(asked or "")
    return settings.model_with_alias(name) or name


def drop_unused(frontends: dict[str, Any], in_use: Container[str], *, keep: str | None = None) -> None:
    """Each frontend holds a tokenizer in memory, so only the newest few unused ones are kept."""
    unused = [name for name in frontends if name not in in_use and name != keep]
    for name in unused[:-_MOST_UNUSED_FRONTENDS]:
        del frontends[name]


def model_not_found(message: str) -> RequestError:
    return RequestError(message, param="model", code="model_not_found", status=404)
