"""`mlxserve pull`."""

import click

from mlxserve.cli.options import current_settings, with_settings
from mlxserve.models import catalog
from mlxserve.models.drafters.download import fetch_head
from mlxserve.system.host import format_bytes


@with_settings("trust_remote_code")
@click.command()
@click.argument("name", metavar="[MODEL]", required=False)
def pull(name: str | None, **_flags: object) -> None:
    """Download a model and its MTP head from Hugging Face; with no name, the default model."""
    settings = current_settings()
    found = catalog.fetch(name or settings.model, settings)
    click.echo(f"{found.name} ({format_bytes(found.size)}) is in {found.folder}")
    fetch_head(found, settings)
