"""`mlxserve cache`."""

import contextlib
import os
from collections import defaultdict
from datetime import datetime
from pathlib import Path

import click

from mlxserve.cache.folder import cached_files
from mlxserve.cli.options import current_settings, with_settings
from mlxserve.errors import MlxserveError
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
    for file in cached_files(root):
        by_model[Path(file).parent].append(file.stat())
    for folder, files in sorted(by_model.items()):
        # The cache sets a file's mtime to order evictions, so only its ctime tells when it was used.
        used = datetime.fromtimestamp(max(file.st_ctime for file in files))
        size = format_bytes(sum(file.st_size for file in files))
        name = folder.name.rpartition("-")[0].replace("--", "/")
        click.echo(f"{name}  {size} in {len(files)} files, last used {used:%Y-%m-%d %H:%M}")
    total = sum(file.st_size for files in by_model.values() for file in files)
    click.echo(f"{format_bytes(total)} in {root}")


@with_settings("cache_dir")
@cache.command()
def clear(**_flags: object) -> None:
    """Delete every stored conversation.

    Stop the server first if they must stay gone: it would write those that it has in memory again.
    """
    root = current_settings().cache_root
    files = {Path(file): file.stat().st_size for file in cached_files(root)}
    click.echo(f"Deleted {format_bytes(delete_cache_files(files))} from {root}")


def delete_cache_files(sizes: dict[Path, int]) -> int:
    """Delete these files and the folders that they leave empty. Returns the bytes freed."""
    for file in sizes:
        try:
            file.unlink(missing_ok=True)
        except OSError as error:
            raise MlxserveError(f"Cannot delete {file}: {error.strerror}.") from None
    for folder in {file.parent for file in sizes}:
        with contextlib.suppress(OSError):  # it holds a file that is not ours
            folder.rmdir()
    return sum(sizes.values())
