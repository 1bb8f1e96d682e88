"""The server and model that an agent will use, and the limits that follow from the model's context."""

from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from mlxserve.cli.client import Client
from mlxserve.config.settings import Settings
from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError
from mlxserve.models import catalog
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.context import context_length

MIN_CONTEXT = 16_384
_MIN_OUTPUT = 4096
_MAX_OUTPUT = 32_000  # what the agents ask for by themselves


@dataclass(frozen=True)
class Target:
    url: str
    model: str
    context: int
    max_output: int
    budget: int | None
    """The one on the command line."""
    budget_in_force: int | None
    """That, or else the server's."""


def served_target(client: Client, settings: Settings, model: str | None, budget: int | None) -> Target:
    entry = _served_model(client, settings, model) if model else client.call("/v1/models/default")
    return _fitted(client.url, entry["id"], entry["context_length"], budget, entry["thinking_budget"])


def planned_target(url: str, settings: Settings, checkpoint: Checkpoint, budget: int | None) -> Target:
    """For a server that is yet to start with these settings."""
    own = settings.for_model(checkpoint.name)
    return _fitted(url, checkpoint.name, context_length(checkpoint, own), budget, own.thinking_budget)


def _fitted(url: str, model: str, context: int, budget: int | None, server_budget: int | None) -> Target:
    if context < MIN_CONTEXT:
        raise MlxserveError(
            f"{model} has a context of {context:,} tokens, and an agent's opening prompt and a turn need "
            f"{MIN_CONTEXT:,}. Choose another model with --model, or raise --context-size."
        )
    # An agent keeps its output limit free at all times, so a large one would leave it little to work in.
    max_output = min(max(context // 8, _MIN_OUTPUT), _MAX_OUTPUT)
    return Target(url, model, context, max_output, budget, server_budget if budget is None else budget)


def _served_model(client: Client, settings: Settings, model: str) -> Json:
    folder = catalog.locate(model, settings) if Path(model).expanduser().is_dir() else None
    name = folder.name if folder else model
    entry: Json = client.call(f"/v1/models/{quote(name)}")
    # The server takes any unknown name without a slash for its default model, which would hide a mistake.
    aliases = [alias for section in settings.per_model.values() for alias in section.get("aliases", ())]
    meant = {"default", entry["id"], entry["id"].rpartition("/")[2], *aliases}
    if "/" not in name and _plain(name) not in map(_plain, meant):
        served = ", ".join(other["id"] for other in client.call("/v1/models")["data"])
        raise MlxserveError(
            f"The server at {client.url} has no model {model}. It has: {served}. "
            "To start another server, give a free --port."
        )
    return entry


def _plain(name: str) -> str:
    return name.removesuffix(":latest").casefold()
