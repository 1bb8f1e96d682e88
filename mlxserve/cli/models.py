"""`mlxserve list`, `load` and `unload`."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import click

from mlxserve.cli.client import CONNECTION_FLAGS, Client
from mlxserve.cli.connection import served_model
from mlxserve.cli.options import current_settings, given_flags, json_option, with_settings
from mlxserve.config.settings import Settings
from mlxserve.errors import MlxserveError
from mlxserve.models import catalog
from mlxserve.models.names import Entry
from mlxserve.models.table import ModelTable
from mlxserve.system.host import format_bytes

_COLUMNS = ("NAME", "SIZE", "QUANTISATION", "CONTEXT", "ABILITIES", "STATE")


@dataclass
class _Row:
    name: str
    size: int = 0
    quantization: str = ""
    context_length: int = 0
    capabilities: Sequence[str] = ()
    model: str | None = None
    """The model that an alias or a preset stands for."""
    problem: str | None = None
    """Why it cannot run."""
    default: bool = False
    loaded: bool = False


@with_settings("model", "models_dir", "embedding_model", "rerank_model", "context_size", *CONNECTION_FLAGS)
@click.command("list", short_help="List the models, and which are loaded.")
@json_option
def list_models(as_json: bool, **_flags: object) -> None:
    """List the models, aliases and presets on this disk and on the running server, the default first."""
    settings = current_settings()
    catalog.warn_of_missing_folders(settings)
    rows = _local_rows(settings)
    if (client := Client.of(settings)).health():
        try:
            rows = _with_served(rows, client)
        except MlxserveError as error:
            click.echo(f"The server at {client.url} is left out: {error}", err=True)
    rows.sort(key=lambda row: (not row.default, row.problem is not None))
    if as_json:
        click.echo(json.dumps(list(map(asdict, rows)), indent=2))
    else:
        _print_table(list(map(_cells, rows)))


@with_settings(*CONNECTION_FLAGS)
@click.command(short_help="Have the running server load a model.")
@click.argument("typed", metavar="[MODEL]", default="default")
def load(typed: str, **_flags: object) -> None:
    """Have the running server load a model, or else its default. Changed files are read anew."""
    settings = current_settings()
    client = Client.of(settings)
    name = served_model(client, settings, typed)["root"]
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
        names = [served_model(client, settings, typed)["root"]]
    for name in names:
        if name not in loaded:
            click.echo(f"{name} is not loaded.")
        elif client.unload(name):
            click.echo(f"{name} is unloaded.")
        else:
            click.echo(f"{name} is in use. It unloads when its requests end, unless another comes first.")
    if not names:
        click.echo("No model is loaded.")


def _local_rows(settings: Settings) -> list[_Row]:
    from mlxserve.runner.loading import obstacle_to_loading

    rows = [
        _row_of(entry) if isinstance(entry, Entry) else _Row(entry.name, problem=str(entry.error))
        for entry in ModelTable(settings, obstacle_to_loading).entries()
    ]
    rows[0].default = True
    return rows


def _row_of(entry: Entry) -> _Row:
    spec = entry.spec
    model = None if entry.name == spec.name else spec.name
    return _Row(
        entry.name, spec.checkpoint.size, spec.quantization, spec.context_length, spec.capabilities, model
    )


def _with_served(local: list[_Row], client: Client) -> list[_Row]:
    """The server's entries replace the local ones, since it may have other folders or --context-size."""
    served, status = client.call("/api/tags")["models"], client.call("/v1/status")
    default = local[0].name if "model" in given_flags() else status["default_model"]
    is_moot = local[0].problem and local[0].name != default  # a default that is not this server's
    rows = {row.name: row for row in local[bool(is_moot) :]}
    for entry in served:
        name, details = entry["name"], entry["details"]
        facts = entry["size"], details["quantization_level"], details["context_length"], entry["capabilities"]
        rows[name] = _Row(name, *facts, details["parent_model"] or None)
    for row in rows.values():
        row.default, row.loaded = row.name == default, row.name in status["loaded"]
    return list(rows.values())


def _cells(row: _Row) -> tuple[str, ...]:
    states = [
        row.model and f"uses {row.model}",
        row.loaded and "loaded",
        row.default and "default",
        row.problem,
    ]
    state = ", ".join(each for each in states if isinstance(each, str))
    if row.problem:
        return row.name, "-", "-", "-", "-", state
    abilities = ", ".join(ability for ability in row.capabilities if ability != "completion") or "completion"
    return (
        row.name,
        format_bytes(row.size),
        row.quantization or "-",
        f"{row.context_length:,}",
        abilities,
        state,
    )


def _print_table(rows: list[tuple[str, ...]]) -> None:
    widths = [max(map(len, column)) for column in zip(_COLUMNS, *rows, strict=True)]
    # A pipe gets no header, so that the first word of every line is a model's name.
    for row in [_COLUMNS, *rows] if sys.stdout.isatty() else rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
