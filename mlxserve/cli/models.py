"""`mlxserve list`, `load` and `unload`."""

import json
import sys
from dataclasses import asdict, dataclass

import click

from mlxserve.cli.client import CONNECTION_FLAGS, Client
from mlxserve.cli.connection import served_name
from mlxserve.cli.options import current_settings, given_flags, json_option, with_settings
from mlxserve.config.settings import Settings
from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError
from mlxserve.models import catalog
from mlxserve.models.drafters.formats import drafter_format
from mlxserve.models.summary import ModelSummary, summarize
from mlxserve.system.host import format_bytes

_COLUMNS = ("NAME", "SIZE", "QUANTISATION", "CONTEXT", "ABILITIES", "STATE")


@dataclass
class _Listing:
    models: dict[str, ModelSummary]
    default: str
    loaded: list[str]
    default_problem: str | None = None


@with_settings("model", "models_dir", "embedding_model", "rerank_model", "context_size", *CONNECTION_FLAGS)
@click.command("list", short_help="List the models, and which are loaded.")
@json_option
def list_models(as_json: bool, **_flags: object) -> None:
    """List the models on this disk and on the running server, the default first."""
    settings = current_settings()
    catalog.warn_of_missing_folders(settings)
    listing = _local_listing(settings)
    if (client := Client.of(settings)).health():
        try:
            _add_served(listing, client)
        except MlxserveError as error:
            click.echo(f"The server at {client.url} is left out: {error}", err=True)
    entries = [
        asdict(model) | {"default": name == listing.default, "loaded": name in listing.loaded}
        for name, model in sorted(
            listing.models.items(), key=lambda pair: (pair[0] != listing.default, pair[0])
        )
    ]
    if as_json:
        click.echo(json.dumps(entries, indent=2))
        return
    rows = list(map(_row, entries))
    if listing.default not in listing.models:
        rows.insert(0, (listing.default, "", "", "", "", f"{listing.default_problem}, default"))
    widths = [max(map(len, column)) for column in zip(_COLUMNS, *rows, strict=True)]
    # A pipe gets no header, so that the first word of every line is a model's name.
    for row in [_COLUMNS, *rows] if sys.stdout.isatty() else rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


@with_settings(*CONNECTION_FLAGS)
@click.command(short_help="Have the running server load a model.")
@click.argument("typed", metavar="[MODEL]", default="default")
def load(typed: str, **_flags: object) -> None:
    """Have the running server load a model; with no name, its default."""
    settings = current_settings()
    client = Client.of(settings)
    name = served_name(client, settings, typed, "all")
    client.load(name)
    click.echo(f"{name} is loaded.")


@with_settings(*CONNECTION_FLAGS)
@click.command(short_help="Have the running server free a model's memory.")
@click.argument("typed", metavar="[MODEL]", required=False)
def unload(typed: str | None, **_flags: object) -> None:
    """Have the running server free a model's memory; with no name, every model's."""
    settings = current_settings()
    client = Client.of(settings)
    loaded = client.loaded_models()
    names = [typed if typed in loaded else served_name(client, settings, typed, "all")] if typed else loaded
    for name in names:
        if name not in loaded:
            click.echo(f"{name} is not loaded.")
        elif client.unload(name):
            click.echo(f"{name} is unloaded.")
        else:
            click.echo(f"{name} is in use. It unloads when its requests end, unless another comes first.")
    if not names:
        click.echo("No model is loaded.")


def _local_listing(settings: Settings) -> _Listing:
    from mlxserve.runner.loading import can_load

    found, default, problem = catalog.scan(settings, can_load), None, "not downloaded"
    try:
        default = catalog.locate(settings.model, settings)
    except MlxserveError as error:
        problem = str(error).rstrip(".")
    listing = _Listing({}, default.name if default else settings.model, loaded=[])
    found |= {name: checkpoint for name, (checkpoint, _) in catalog.scan_encoders(settings).items()}
    if not default or drafter_format(default.config):
        listing.default_problem = "a drafter and no chat model" if default else problem
    else:
        found[default.name] = default
    for name, checkpoint in found.items():
        listing.models[name] = summarize(
            checkpoint, settings.for_model(name, is_default=name == listing.default)
        )
    return listing


def _add_served(listing: _Listing, client: Client) -> None:
    """The server may have other folders and another --context-size, and what it says is what apps get."""
    served, listing.loaded = client.call("/api/tags?task=all")["models"], client.loaded_models()
    if served and "model" not in given_flags():
        listing.default = served[0]["name"]
    for entry in served:
        if "capabilities" not in entry:
            raise MlxserveError("it is older than this command, so restart it.")
        name, details = entry["name"], entry["details"]
        listing.models[name] = ModelSummary(
            name,
            entry["size"],
            details["quantization_level"],
            details["context_length"],
            entry["capabilities"],
        )


def _row(entry: Json) -> tuple[str, ...]:
    return (
        entry["name"],
        format_bytes(entry["size"]),
        entry["quantization"] or "-",
        f"{entry['context_length']:,}",
        ", ".join(ability for ability in entry["capabilities"] if ability != "completion"),
        ", ".join(state for state in ("loaded", "default") if entry[state]),
    )
