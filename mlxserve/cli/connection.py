"""The server and the model that a command talks to."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import click

from mlxserve.api.transport.sockets import is_loopback
from mlxserve.cli.client import Client
from mlxserve.cli.options import given_flags
from mlxserve.cli.temporary_server import temporary_server
from mlxserve.config.settings import DEFAULT_MODEL_ONLY, Settings, flag_name
from mlxserve.config.sources import load_configuration
from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError, RequestError
from mlxserve.models import catalog
from mlxserve.models.fetch import fetch_default
from mlxserve.models.matching import parts_of, without_tag
from mlxserve.models.names import Entry, model_behind, own_name, stand_in_task
from mlxserve.models.table import ModelTable

OWN_SERVER_FLAGS = ("models_dir", "context_size")
"""The flags of a command that starts a server if none runs. A running server cannot be given them."""
_HUB_ID = re.compile(r"[A-Za-z][\w-]*/[A-Za-z][\w.]*-[\w.-]+")  # the hyphen tells it from "and/or"
_OLLAMA_NAME = re.compile(
    r"(code|tiny)?(llama|llava|gemma|qwen|qwq|phi|granite|smollm|glm|olmo|deepseek|gpt-oss|nemotron"
    r"|(mis|mix|codes|devs|magis|minis)tral)([\d-][\w.-]*)?"
)


class UnknownModel(MlxserveError):
    """The running server has no model of this name."""


@contextlib.contextmanager
def running_or_own_server(settings: Settings, typed: str | None) -> Iterator[tuple[Client, str]]:
    """A client and the name to ask for. A server that is started here lasts as long as the block."""
    client = Client.of(settings)
    if is_running(client):
        yield client, _chosen_model(client, settings, typed)
        return
    entry, flags = model_to_start(typed)
    click.secho(
        f"No server is running, so {entry.model.name} is loaded for this command.", dim=True, err=True
    )
    with temporary_server(settings.key, **flags) as client:
        yield client, entry.name


def typed_model() -> str | None:
    model: str | None = given_flags().get("model")
    return model


def model_to_start(typed: str | None, *, may_download: bool = True) -> tuple[Entry, Json]:
    """What a name means with no server running, and the flags that make it a new server's default model.

    It is downloaded here, where that can show its progress.
    """
    given = {name: value for name, value in given_flags().items() if name != "model"}
    usual = ModelTable(load_configuration(given).settings)
    preset = own_name(without_tag(typed or ""), usual.settings.presets)
    model = _model_flag(model_behind(typed or "", usual.settings), usual)
    flags = {"model": model}
    if (name := catalog.source_of(model, usual.settings).name) != usual.default_name:
        # It gets what it would have on a running server, and so not the usual default's adapter.
        own = usual.settings_for(name)
        flags |= {key: getattr(own, key) for key in DEFAULT_MODEL_ONLY if key not in given}
    table = ModelTable(load_configuration(given | flags).settings)
    if may_download:
        fetch_default(table)
    return table.resolve(preset, "chat"), flags


def _model_flag(typed: str, usual: ModelTable) -> str:
    """A name means what it would in a request. Failing that, it is a path or an id to download."""
    try:
        name = usual.resolve(typed, "chat").model.name
    except RequestError as error:
        if error.status != 404:
            raise
        return usual.settings.model if stand_in_task(typed) else typed
    return usual.settings.model if name == usual.default_name else name


def names_a_model(word: str, settings: Settings) -> bool:
    """Raises for a word that is clearly meant as a model, if it is ambiguous or there is none."""
    is_own = own_name(without_tag(word), [*settings.presets, *settings.aliased])
    if len(word.split()) != 1 or (stand_in_task(word) and not is_own):
        return False
    client = Client.of(settings)
    try:
        client.model(word) if client.health() else ModelTable(settings).resolve(word, None)
    except RequestError as error:
        is_tagged = word.endswith(":latest") or (bool({":", "/"} & set(word)) and parts_of(word).details)
        is_familiar = (_HUB_ID.fullmatch(word) or _OLLAMA_NAME.fullmatch(word)) and not Path(word).exists()
        if error.status != 404 or is_tagged or is_familiar:
            raise
        return False
    return True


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


def served_model(client: Client, settings: Settings, typed: str | None) -> Json:
    """The server's entry for a model that the user typed, or for its own default."""
    path = Path(typed or "").expanduser()
    folder_name = catalog.source_of(typed, settings).name if typed and path.is_dir() else None
    try:
        entry = client.model(folder_name or typed or "default")
    except RequestError as error:
        raise (UnknownModel(str(error)) if error.status == 404 else error) from None
    if folder_name not in (None, entry["id"]):
        raise UnknownModel(
            f"The server at {client.url} has no model {typed}. To start another, give a free --port."
        )
    return entry


def _chosen_model(client: Client, settings: Settings, typed: str | None) -> str:
    """The model to ask the running server for. One that it lacks is downloaded, if it is on this machine."""
    try:
        return str(served_model(client, settings, typed)["id"])
    except UnknownModel:
        if (
            not typed
            or "/" not in typed
            or Path(typed).expanduser().exists()
            or not _is_on_this_machine(client)
        ):
            raise
    downloaded, _ = model_to_start(typed)  # into the hub cache, where the server will find it
    return str(client.model(downloaded.name)["id"])


def _is_on_this_machine(client: Client) -> bool:
    return is_loopback(urlsplit(client.url).hostname or "")
