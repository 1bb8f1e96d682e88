"""The `mlxserve` command, its list of subcommands, and how an error ends it."""

import os
import sys

import click

from mlxserve.cli import cache, chat, diagnose, downloads, inspect, models, run, status
from mlxserve.cli.bench.command import bench
from mlxserve.cli.help import CommandWithHeadings, MainGroup
from mlxserve.cli.launch.command import launch
from mlxserve.cli.options import given_flags, with_settings
from mlxserve.cli.serve import serve
from mlxserve.cli.service.command import service
from mlxserve.cli.temporary_server import serve_for_parent
from mlxserve.errors import MlxserveError
from mlxserve.system.logs import log_to_console


@with_settings()
@click.command("serve", cls=CommandWithHeadings)
def serve_command(**_flags: object) -> None:
    """Start the server, as mlxserve alone does."""
    serve(given_flags(), as_service=False)


@with_settings()
@click.group(
    cls=MainGroup,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    commands=[
        serve_command,
        run.run,
        chat.chat,
        launch,
        chat.answer_now,
        downloads.pull,
        downloads.remove,
        models.list_models,
        inspect.inspect,
        models.load,
        models.unload,
        status.status,
        diagnose.config,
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
    """Serve a reasoning model on localhost, with an exact thinking budget.

    \b
    Examples:
      mlxserve --thinking-budget 64     Start the server
      mlxserve run "What is 17 * 23?"   Ask one question
      mlxserve COMMAND --help           Show a command's flags
    """
    if context.invoked_subcommand is None:
        serve(given_flags(), as_service=False)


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
