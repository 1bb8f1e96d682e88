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
from mlxserve.models.checkpoint import Checkpoint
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
    """Why the default is not among `models`."""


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
    names = sorted(listing.models, key=lambda name: (name != listing.default, name))
    entries = [
        asdict(listing.models[name]) | {"default": name == listing.default, "loaded": name in listing.loaded}
        for name in names
    ]
    if as_json:
        click.echo(json.dumps(entries, indent=2))
        return
    rows = list(map(_row, entries))
    if listing.default not in listing.models:
        rows.insert(0, (listing.default, "", "", "", "", f"{listing.default_problem}, default"))
    _print_table(rows)


@with_settings(*CONNECTION_FLAGS)
@click.command(short_help="Have the running server load a model.")
@click.argument("typed", metavar="[MODEL]", default="default")
def load(typed: str, **_flags: object) -> None:
    """Have the running server load a model. With no MODEL, it loads its default."""
    settings = current_settings()
    client = Client.of(settings)
    name = served_name(client, settings, typed, "all")
    client.load(name)
    click.echo(f"{name} is loaded.")


@with_settings(*CONNECTION_FLAGS)
@click.command(short_help="Have the running server free a model's memory.")
@click.argument("typed", metavar="[MODEL]", required=False)
def unload(typed: str | None, **_flags: object) -> None:
    """Have the running server free a model's memory. With no MODEL, it unloads them all."""
    settings = current_settings()
    client = Client.of(settings)
    loaded = client.loaded_models()
    names = loaded
    if typed:
        names = [typed if typed in loaded else served_name(client, settings, typed, "all")]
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

    found = catalog.scan(settings, can_load)
    found |= {name: checkpoint for name, (checkpoint, _) in catalog.scan_encoders(settings).items()}
    default, problem = _locate_default(settings)
    default_name = default.name if default else settings.model
    if default and not problem:
        found[default_name] = default
    models = {
        name: summarize(checkpoint, settings.for_model(name, is_default=name == default_name))
        for name, checkpoint in found.items()
    }
    return _Listing(models, default_name, loaded=[], default_problem=problem)


def _locate_default(settings: Settings) -> tuple[Checkpoint | None, str | None]:
    """The default model if it is on this disk, and what keeps it from being used, if anything."""
    try:
        default = catalog.locate(settings.model, settings)
    except MlxserveError as error:
        return None, str(error).rstrip(".")
    if not default:
        return None, "not downloaded"
    return default, "a drafter and no chat model" if drafter_format(default.config) else None


def _add_served(listing: _Listing, client: Client) -> None:
    """The server's entries replace the local ones, since it may have other folders or --context-size."""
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


def _print_table(rows: list[tuple[str, ...]]) -> None:
    widths = [max(map(len, column)) for column in zip(_COLUMNS, *rows, strict=True)]
    # A pipe gets no header, so that the first word of every line is a model's name.
    for row in [_COLUMNS, *rows] if sys.stdout.isatty() else rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
