"""`mlxserve list`."""

import contextlib

import click

from mlxserve.cli.options import current_settings, with_settings
from mlxserve.errors import MlxserveError
from mlxserve.models import catalog
from mlxserve.models.drafters.formats import drafter_format
from mlxserve.system.host import format_bytes


@with_settings("model", "models_dir")
@click.command("list")
def list_models(**_flags: object) -> None:
    """List the chat models on this disk, the default first."""
    from mlxserve.runner.loading import can_load

    settings, default = current_settings(), None
    with contextlib.suppress(MlxserveError):
        default = catalog.locate(settings.model, settings)
    if default and drafter_format(default.config):
        rows = {default.name: "a drafter and no chat model, default"}
    elif default:
        rows = {default.name: f"{format_bytes(default.size)}, default"}
    else:
        rows = {settings.model: "not downloaded, default"}
    for name, found in catalog.scan(settings, can_load).items():
        rows.setdefault(name, format_bytes(found.size))
    for name, note in rows.items():
        click.echo(f"{name:<{max(map(len, rows))}}  {note}")
