"""`mlxserve pull` and `mlxserve rm`."""

import logging
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import click

from mlxserve.cache.folder import conversations_of, delete_files
from mlxserve.cli.client import CONNECTION_FLAGS, Client
from mlxserve.cli.options import current_settings, with_settings
from mlxserve.config.settings import Settings
from mlxserve.config.sources import config_file
from mlxserve.errors import MlxserveError
from mlxserve.models import catalog, hub, hub_cache
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.drafters import mtp
from mlxserve.models.drafters.download import fetch_head
from mlxserve.models.drafters.formats import drafter_format
from mlxserve.models.matching import without_tag
from mlxserve.models.names import Entry, model_behind, own_name
from mlxserve.models.preview import preview
from mlxserve.models.table import ModelTable
from mlxserve.system.host import format_bytes

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5


@with_settings("trust_remote_code", "memory_limit")
@click.command(short_help="Download, repair or update a model.")
@click.argument("name", metavar="[MODEL]", required=False)
def pull(name: str | None, **_flags: object) -> None:
    """Download, repair or update a model and its MTP head, by its Hugging Face id or URL.

    With no MODEL, it pulls the default model. For a name such as qwen3:4b, it suggests MLX conversions.
    """
    settings = current_settings()
    name = model_behind(hub.id_from_url(name or "default"), settings)
    source = catalog.source_of(name, settings)
    if source.folder:  # the user's own has no revision to update, but an adapter may lack its base
        found = catalog.fetch(name, settings)
    else:
        found = _download(source.name, _downloaded(source, settings), settings)
    click.echo(f"{found.name} ({format_bytes(found.size)}) is in {found.folder}")
    fetch_head(found, settings)


@with_settings("models_dir", "cache_dir", *CONNECTION_FLAGS)
@click.command("rm", short_help="Delete a downloaded model.")
@click.argument("name", metavar="MODEL")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
def remove(name: str, yes: bool, **_flags: object) -> None:
    """Delete a downloaded model and its stored conversations. It asks first."""
    settings = current_settings()
    name = _removable_name(hub.id_from_url(name), settings)
    client, table = Client.of(settings), ModelTable(settings)
    server = client.call("/v1/status") if client.health() else None
    adapters = _adapters_on(name, table)
    affected = [name, *adapters]
    if server and server["default_model"] in affected:
        raise MlxserveError(
            f"{name} serves as the default model of the server at {client.url}. Stop that first."
        )
    for adapter in adapters:
        click.echo(f"The adapter {adapter} cannot run without {name}.", err=True)
    roots = {settings.cache_root, *([Path(server["cache_dir"])] if server else [])}
    conversations = _conversations(name, roots)
    what = name + (" and its stored conversations" if conversations else "")
    if not yes:
        size = sum(hub_cache.stored_files(name).values()) + sum(conversations.values())
        _confirm(f"{what} ({format_bytes(size)})")
    if hub_cache.is_downloading(name):
        raise MlxserveError(f"{name} is being downloaded. Stop that first.")
    # A server that kept it loaded would go on answering with it, and would store more conversations.
    if server and not all(map(client.unload, affected)):
        raise MlxserveError(
            f"Nothing was deleted: {name} is answering a request, or one waits for it. Try again later."
        )
    freed = hub_cache.delete(name)
    while server and not all(map(client.unload, affected)):  # a request came just before the files went
        time.sleep(_POLL_SECONDS)
    freed += delete_files(_conversations(name, roots))
    click.echo(f"Deleted {what}, which freed {format_bytes(freed)}.")
    for head in mtp.companion_names(name):
        if head != name and hub_cache.repository_folder(head).exists():
            click.echo(f"Its MTP head stays, since other conversions can use it: mlxserve rm {head}")
    if name == table.default_name:
        click.echo("It is the default model, so the server will download it again when it next starts.")


def _downloaded(source: catalog.Source, settings: Settings) -> Checkpoint | None:
    """A download that cannot be read counts as absent, so that it can be repaired."""
    try:
        return catalog.read(source, settings)
    except MlxserveError:
        return None


def _download(name: str, here: Checkpoint | None, settings: Settings) -> Checkpoint:
    try:
        listing = hub.fetch_listing(name)
    except MlxserveError as error:
        if not here:
            raise
        log.warning("Keeping the copy that is here. %s", error)
        hub_cache.delete_abandoned_parts(name)
        return here
    if not here or hub.revision_of(here) != listing.commit:
        _warn_if_it_cannot_run(listing, settings)
    found = hub.download(listing, with_code=settings.for_model(name).trust_remote_code)
    if here and here.folder.name != found.folder.name:
        click.echo(f"Updated {name} from {here.folder.name[:7]} to {found.folder.name[:7]}.")
    return found


def _warn_if_it_cannot_run(listing: hub.Listing, shared: Settings) -> None:
    """Only a warning: the model may be meant for another machine, or for other settings."""
    name = listing.model
    with_code = shared.for_model(name).trust_remote_code
    settings = shared.for_model(name, is_default=name == shared.model)
    settings = settings.model_copy(update={"trust_remote_code": with_code})
    try:
        with preview(listing, with_code=with_code) as remote:
            problems = list(_problems(name, remote, settings))
    except MlxserveError as error:
        problems = [str(error)]
    for problem in problems:
        log.warning("%s", problem)


def _problems(name: str, checkpoint: Checkpoint, settings: Settings) -> Iterator[str]:
    from mlxserve.cli.assessment import assess, assess_encoder
    from mlxserve.runner.loading import obstacle_to_loading

    if drafter := drafter_format(checkpoint.config):
        if not drafter.kind:
            yield f"{name} is {drafter.purpose}."
        return
    spec = ModelTable(settings, obstacle_to_loading).describe(checkpoint, settings)
    if spec.encoder:
        _, fit = assess_encoder(spec, spec.encoder)
    else:
        assessment = assess(spec, is_downloaded=False)
        fit = assessment.fit
        if not assessment.frontend.template.exists:
            yield f"{name} has no chat template, so it cannot chat without --chat-template."
    if fit.verdict != "fits":
        yield fit.explanation


def _removable_name(name: str, settings: Settings) -> str:
    """The id of something in the hub's cache, which may be a download that never finished."""
    if own_name(without_tag(name), settings.presets):
        raise MlxserveError(f"{name} is a preset. To remove it, edit {config_file()}")
    name, folder = catalog.source_of(name, settings)
    if folder:
        raise MlxserveError(f"{name} is a folder of yours, so it stays. It is at {folder}")
    repository = hub_cache.repository_folder(name)
    if repository.is_symlink():
        raise MlxserveError(
            f"{name} links to a folder of yours, so it stays. It is at {repository.resolve()}"
        )
    if not repository.is_dir():
        raise MlxserveError(f"{name} is not in Hugging Face's cache, and rm deletes from nowhere else.")
    return name


def _adapters_on(base: str, table: ModelTable) -> list[str]:
    checkpoints = {entry.model.checkpoint for entry in table.entries() if isinstance(entry, Entry)}
    return sorted(
        {each.name for each in checkpoints if each.adapter and each.adapter.base_name == base} - {base}
    )


def _conversations(name: str, roots: set[Path]) -> dict[Path, int]:
    return {file: size for root in roots for file, size in conversations_of(root, name).items()}


def _confirm(what: str) -> None:
    if not _has_terminal():
        raise MlxserveError(f"Nothing was deleted: there is no terminal to ask on. --yes deletes {what}.")
    if not click.confirm(f"Delete {what}?", err=True):
        raise MlxserveError("Nothing was deleted.")


def _has_terminal() -> bool:
    return sys.stdin.isatty()
