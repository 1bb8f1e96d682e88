"""The server and model that an agent will use, and the limits that follow from the model's context."""

from dataclasses import dataclass, replace
from typing import Literal

from mlxserve.cli.client import Client
from mlxserve.cli.connection import served_model, typed_model
from mlxserve.config.settings import Settings
from mlxserve.errors import MlxserveError
from mlxserve.models.names import Entry

MIN_CONTEXT = 16_384  # an agent's opening prompt alone takes about 4,000 to 12,000 tokens
_MIN_OUTPUT = 4096  # the limit also bounds the file that an agent can write in one call
_MAX_OUTPUT = 32_000  # what the agents ask for by themselves


@dataclass(frozen=True)
class Target:
    url: str
    model: str
    context: int
    max_output: int
    budget: int | None
    """The thinking budget on the command line."""
    budget_in_force: int | None
    """The budget on the command line, or else the server's."""
    image_input: Literal["image"] | None = None
    """OpenCode withholds pictures from a model that is not said to take them."""


def served_target(client: Client, settings: Settings, budget: int | None) -> Target:
    entry = served_model(client, settings, typed_model())
    target = _checked_target(
        client.url, entry["id"], entry["context_length"], budget, entry["thinking_budget"]
    )
    return replace(target, image_input="image" if entry.get("vision") else None)


def planned_target(url: str, entry: Entry, budget: int | None) -> Target:
    """For a server that is yet to start."""
    spec = entry.spec
    target = _checked_target(url, entry.name, spec.context_length, budget, spec.settings.thinking_budget)
    return replace(target, image_input="image" if spec.sees else None)


def _checked_target(
    url: str, model: str, context: int, budget: int | None, server_budget: int | None
) -> Target:
    if context < MIN_CONTEXT:
        raise MlxserveError(
            f"{model} has a context of {context:,} tokens, and an agent's opening prompt and a turn need "
            f"{MIN_CONTEXT:,}. Choose another model with --model, or raise --context-size."
        )
    # An agent keeps its output limit free at all times, so a large one would leave it little to work in.
    max_output = min(max(context // 8, _MIN_OUTPUT), _MAX_OUTPUT)
    return Target(url, model, context, max_output, budget, server_budget if budget is None else budget)
