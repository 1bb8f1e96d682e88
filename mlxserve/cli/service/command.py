"""`mlxserve service`."""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import click
import huggingface_hub.constants

from mlxserve.api.transport.sockets import check_exposure, listen
from mlxserve.cli.client import Client
from mlxserve.cli.help import CommandWithHeadings
from mlxserve.cli.options import current_settings, given_flags, with_settings
from mlxserve.cli.serve import serve
from mlxserve.cli.service import launchctl
from mlxserve.cli.service.plist import agent_path, render_plist
from mlxserve.config.settings import MODEL_SETTINGS, Settings
from mlxserve.config.sources import config_file, environment, load_configuration, save_settings
from mlxserve.errors import MlxserveError
from mlxserve.models import catalog
from mlxserve.models.drafters.choice import choose_drafter
from mlxserve.models.fetch import fetch_default
from mlxserve.models.table import ModelTable
from mlxserve.system import host
from mlxserve.system.logs import crash_log, log_file

_LOADING_SECONDS = 600
# macOS asks for permission before a program reads these, and a background service may not get it.
_GUARDED_FOLDERS = ("~/Documents", "~/Desktop", "~/Downloads", "~/Library/Mobile Documents", "/Volumes")


def _needs_launchd(command: Callable[..., None]) -> Callable[..., None]:
    """Refuse a command off macOS. A check in the group would also refuse the command's --help."""

    @functools.wraps(command)
    def checked(**options: object) -> None:
        if not host.is_macos():
            raise MlxserveError("The service needs launchd, so it works only on macOS. Here, run: mlxserve")
        command(**options)

    return checked


@click.group()
def service() -> None:
    """Run the server in the background under launchd, from login on."""


@with_settings()
@service.command(cls=CommandWithHeadings, short_help="Save these flags and start the service.")
@_needs_launchd
def install(**_flags: object) -> None:
    """Fetch the model, save these flags, and start the service. Run it again to change them."""
    settings = current_settings()
    check_exposure(settings)
    if not settings.port:
        raise MlxserveError("A service needs a fixed --port.")
    found = fetch_default(ModelTable(settings)).checkpoint
    if settings.shard:
        _check_cluster(settings, found.name)
    # A drafter that the service could not use is refused now, while the user sees the message.
    choose_drafter(found, settings.for_model(found.name), may_download=True)
    _warn_of_guarded_folders(settings, found.folder)
    _check_port(settings)
    # The shell's variables are saved too, since launchd does not pass them on.
    save_settings(environment() | given_flags(), _with_full_names(settings), found.name)
    launchctl.unload()
    _write_plist()
    _start(settings)
    click.echo(f"Its settings are in {config_file()}")


@service.command()
@_needs_launchd
def uninstall() -> None:
    """Remove the service. Settings, caches and models stay."""
    launchctl.unload()
    agent_path().unlink(missing_ok=True)
    click.echo("The service is not installed any more.")


@service.command()
@_needs_launchd
def start() -> None:
    """Start the service, if it is not running."""
    _start(_saved_settings())


@service.command()
@_needs_launchd
def stop() -> None:
    """Stop the service until the next start or login."""
    launchctl.unload()
    click.echo("The service is stopped.")


@service.command()
@_needs_launchd
def restart() -> None:
    """Start the service again, with the config file as it is now."""
    settings = _saved_settings()  # read first, so that a broken file leaves the service running
    launchctl.unload()
    _start(settings)


@service.command()
@_needs_launchd
def status() -> None:
    """Say whether the service is running, and if not, why."""
    click.echo(f"The service is {describe_service()}.")
    if not launchctl.running_pid():
        sys.exit(1)


@service.command()
@click.option("-f", "--follow", is_flag=True, help="Keep printing new lines.")
@_needs_launchd
def logs(follow: bool) -> None:
    """Print the end of the log."""
    if not log_file().exists():
        raise MlxserveError(f"There is no log yet at {log_file()}.")
    os.execvp("tail", ["tail", "-n", "50", *(["-F"] if follow else []), str(log_file())])


@service.command()
def plist() -> None:
    """Print the launchd agent's property list."""
    click.echo(render_plist(), nl=False)


@service.command(hidden=True)
def run() -> None:
    """What launchd starts."""
    serve(given_flags(), as_service=True)


def describe_service() -> str:
    if not (state := launchctl.state()):
        return "stopped" if agent_path().exists() else "not installed"
    if state.pid:
        return f"running as process {state.pid}"
    cause = _cause_of_exit({log_file(): 0, crash_log(): 0}, state)
    return f"not running: {cause.rstrip('.')}"


def _check_port(settings: Settings) -> None:
    """Raise if another program has the port, before a working service is stopped in vain."""
    pid, health = launchctl.running_pid(), Client.of(settings).health()
    if not (health and health["pid"] == pid):
        for listener in listen(settings):
            listener.close()


def _write_plist() -> None:
    try:
        for folder in (agent_path().parent, crash_log().parent):
            folder.mkdir(parents=True, exist_ok=True)
        agent_path().write_bytes(render_plist())
        agent_path().chmod(0o644)  # launchd refuses one that others can write
    except OSError as error:
        raise MlxserveError(f"Cannot write {error.filename}: {error.strerror}.") from None


def _with_full_names(settings: Settings) -> Settings:
    """A short name could stop being unique, and then the service would not start."""
    names = {key: getattr(settings, key) for key in MODEL_SETTINGS}
    return settings.model_copy(
        update={key: _full_name(name, settings) for key, name in names.items() if name}
    )


def _full_name(typed: str, settings: Settings) -> str:
    return typed if Path(typed).expanduser().exists() else catalog.source_of(typed, settings).name


def _check_cluster(settings: Settings, model: str) -> None:
    from mlxserve.config.cluster import check_features, read_topology

    if settings.rank is None or not settings.hostfile:
        raise MlxserveError("A service does not get MLX's variables, so --shard needs --rank and --hostfile.")
    read_topology(settings)
    check_features(settings.for_model(model))


def _saved_settings() -> Settings:
    """The settings as the service sees them: the config file, without this shell's variables."""
    return load_configuration({}, variables={}).settings


def _start(settings: Settings) -> None:
    if not agent_path().exists():
        raise MlxserveError("The service is not installed. Run: mlxserve service install")
    log_sizes = {file: file.stat().st_size if file.exists() else 0 for file in (log_file(), crash_log())}
    if not launchctl.running_pid():
        launchctl.unload()
        launchctl.load()
    _wait_until_ready(settings, log_sizes)


def _wait_until_ready(settings: Settings, log_sizes: dict[Path, int]) -> None:
    client, deadline = Client.of(settings), time.monotonic() + _LOADING_SECONDS
    while time.monotonic() < deadline:
        state, health = launchctl.state(), client.health()
        if state and health and (health["status"], health["pid"]) == ("ok", state.pid):
            click.echo(f"The service is running at {client.url}")
            return
        if settings.shard and state and state.pid:  # it is ready only once every Mac has started
            click.echo("This rank has started. Start the service on every other Mac too.")
            click.echo("To see whether they join, run: mlxserve service logs")
            return
        if not state or (not state.pid and state.last_exit):
            raise MlxserveError(f"The service did not start: {_cause_of_exit(log_sizes, state)}")
        time.sleep(launchctl.RETRY_SECONDS / 2)
    raise MlxserveError(
        "The service is not ready. macOS may be asking for a permission. See: mlxserve service logs"
    )


def _cause_of_exit(offsets: dict[Path, int], state: launchctl.JobState | None) -> str:
    """The fatal error at the end of a log, or else launchd's status. Each log is read from its offset."""
    for file, offset in offsets.items():
        with contextlib.suppress(OSError):
            lines = file.read_bytes()[offset:].decode(errors="replace").strip().splitlines()
            if lines and (file == crash_log() or " CRITICAL " in lines[-1]):
                return lines[-1].rpartition(" CRITICAL ")[2]
    return f"it ended with {state.last_exit if state else 'no status'}. See: mlxserve service logs"


def _warn_of_guarded_folders(settings: Settings, model: Path) -> None:
    python, package = Path(sys.prefix), Path(__file__).parents[2]
    hub = Path(huggingface_hub.constants.HF_HUB_CACHE)
    for path in (python, package, model, hub, config_file(), settings.cache_root, *settings.models_dir):
        for folder in _GUARDED_FOLDERS:
            if path.resolve().is_relative_to(Path(folder).expanduser().resolve()):
                warning = f"Warning: macOS may keep a background service out of {folder}, which holds {path}."
                click.echo(f"{warning} Move it if the service does not start.", err=True)
