"""The command line."""

import os
import sys

import click

from mlxserve.cli import cache, chat, diagnose, downloads, inspect, models
from mlxserve.cli.bench.command import bench
from mlxserve.cli.launch.command import launch
from mlxserve.cli.options import with_settings
from mlxserve.cli.serve import serve
from mlxserve.cli.service.command import service
from mlxserve.cli.temporary_server import serve_for_parent
from mlxserve.errors import MlxserveError
from mlxserve.system.logs import log_to_console


@with_settings()
@click.group(
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    commands=[
        chat.chat,
        chat.answer_now,
        launch,
        downloads.pull,
        downloads.remove,
        models.list_models,
        inspect.inspect,
        diagnose.config,
        diagnose.status,
        diagnose.doctor,
        bench,
        cache.cache,
        service,
        serve_for_parent,
    ],
)
@click.version_option(package_name="mlxserve")
@click.pass_context
def mlxserve(context: click.Context, /, **_flags: object) -> None:
    """Serve a reasoning model on localhost, with an exact thinking budget."""
    if context.invoked_subcommand is None:
        serve(as_service=False)


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    log_to_console()
    try:
        mlxserve.main(prog_name="mlxserve", standalone_mode=False)
    except click.ClickException as error:
        click.echo(f"mlxserve: {error.format_message()}", err=True)
        sys.exit(error.exit_code)
    except MlxserveError as error:
        sys.exit(f"mlxserve: {error}")
    except (click.Abort, KeyboardInterrupt):
        sys.exit(130)
