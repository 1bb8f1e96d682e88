"""The server and the model that a command talks to."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote, urlsplit

import click

from mlxserve.api.transport.sockets import is_loopback
from mlxserve.cli.client import Client
from mlxserve.cli.options import given_flags
from mlxserve.cli.temporary_server import temporary_server
from mlxserve.config.settings import Settings, flag_name
from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError
from mlxserve.models import catalog
from mlxserve.models.fetch import fetch_default_model
from mlxserve.models.names import closest_names, without_tag

OWN_SERVER_FLAGS = ("models_dir", "context_size")
"""The flags of a command that starts a server if none runs. A running server cannot be given them."""


class UnknownModel(MlxserveError):
    """The running server has no model of this name."""


@contextlib.contextmanager
def running_or_own_server(settings: Settings) -> Iterator[tuple[Client, str]]:
    """A client and the model's name. A server that is started here lasts as long as the block."""
    client = Client.of(settings)
    if is_running(client):
        yield client, _chosen_model(client, settings)
        return
    checkpoint = fetch_default_model(settings)  # here, where a download can show its progress
    click.secho(f"No server is running, so {checkpoint.name} is loaded for this command.", dim=True, err=True)
    with temporary_server(settings.key) as client:
        yield client, checkpoint.name


def is_running(client: Client) -> bool:
    """Raises if no server answers at an address where none could be started either."""
    if client.health():
        for name in (*OWN_SERVER_FLAGS, "image_tokens"):
            if name in given_flags():
                unused = f"{flag_name(name)} is not used: the server at {client.url} has its own."
                click.echo(unused, err=True)
        return True
    if not _is_on_this_machine(client):
        raise MlxserveError(f"No server answers at {client.url}. One can be started only on loopback.")
    return False


def served_model(client: Client, settings: Settings) -> Json:
    """The server's entry for the model that --model names, or for its own default."""
    name = served_name(client, settings, settings.model) if "model" in given_flags() else "default"
    entry: Json = client.call(f"/v1/models/{quote(name)}")
    return entry


def served_name(client: Client, settings: Settings, typed: str, task: str = "chat") -> str:
    """The server's whole name for the model that the user typed.

    An unknown name is an error here. The server would answer with its default, and so hide a mistake.
    """
    folder = catalog.locate(typed, settings) if Path(typed).expanduser().is_dir() else None
    name = folder.name if folder else without_tag(typed)
    served = [str(entry["id"]) for entry in client.call(f"/v1/models?task={task}")["data"]]
    if name == "default":
        return served[0]
    close = closest_names(settings.model_with_alias(name) or name, served)
    if len(close) > 1:
        raise MlxserveError(f"{typed} could be {' or '.join(close)}. Give the whole name.")
    if not close:
        raise UnknownModel(
            f"The server at {client.url} has no model {typed}. It has: {', '.join(served)}. "
            "To start another server, give a free --port."
        )
    return close[0]


def _chosen_model(client: Client, settings: Settings) -> str:
    """The model to ask the running server for. One that it lacks is downloaded, if it is on this machine."""
    if "model" not in given_flags():
        return served_name(client, settings, "default")
    try:
        return served_name(client, settings, settings.model)
    except UnknownModel:
        if Path(settings.model).expanduser().exists():
            raise
        if "/" not in settings.model:  # it is no Hugging Face id, so the server picks a model
            meant: str = client.call(f"/v1/models/{quote(settings.model)}")["id"]
            click.secho(f"No model is named {settings.model}, so {meant} answers.", dim=True, err=True)
            return meant
        if not _is_on_this_machine(client):
            raise
    downloaded = fetch_default_model(settings)  # into the hub cache, where the server will find it
    return served_name(client, settings, downloaded.name)


def _is_on_this_machine(client: Client) -> bool:
    return is_loopback(urlsplit(client.url).hostname or "")
