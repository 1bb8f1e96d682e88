"""`mlxserve cache`."""

import os
from collections import defaultdict
from datetime import datetime
from pathlib import Path

import click

from mlxserve.cache import folder
from mlxserve.cli.client import CONNECTION_FLAGS, Client
from mlxserve.cli.options import current_settings, given_flags, with_settings
from mlxserve.system.host import format_bytes


@click.group()
def cache() -> None:
    """Look at or empty the disk cache."""


@with_settings("cache_dir")
@cache.command("list")
def list_(**_flags: object) -> None:
    """Show how much is stored for each model."""
    root = current_settings().cache_root
    by_model: dict[Path, list[os.stat_result]] = defaultdict(list)
    for file in folder.cached_files(root):
        by_model[Path(file).parent].append(file.stat())
    for path, files in sorted(by_model.items()):
        # The cache sets a file's mtime to order evictions, so only its ctime tells when it was used.
        used = datetime.fromtimestamp(max(file.st_ctime for file in files))
        size = format_bytes(sum(file.st_size for file in files))
        name = path.name.rpartition("-")[0].replace("--", "/")
        click.echo(f"{name}  {size} in {len(files)} files, last used {used:%Y-%m-%d %H:%M}")
    total = sum(file.st_size for files in by_model.values() for file in files)
    click.echo(f"{format_bytes(total)} in {root}")


@with_settings("cache_dir", *CONNECTION_FLAGS)
@cache.command(short_help="Delete every stored conversation.")
def clear(**_flags: object) -> None:
    """Delete every stored conversation, from the disk and from the running server's memory."""
    settings = current_settings()
    root, client = settings.cache_root, Client.of(settings)
    click.echo(f"Deleted {format_bytes(folder.clear(root))} from {root}")
    if not client.health():
        return
    served_root = Path(client.call("/v1/status")["cache_dir"])
    if "cache_dir" in given_flags() and served_root.resolve() != root.resolve():
        click.echo(
            f"The server at {client.url} keeps its conversations, since its cache is in {served_root}."
        )
        return
    running = client.call("/v1/cache", method="DELETE")["running_requests"]
    others = f", except {running} still running" if running else ""
    click.echo(f"The server at {client.url} has forgotten its conversations{others}.")
