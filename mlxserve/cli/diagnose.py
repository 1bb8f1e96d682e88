"""`mlxserve config` and `doctor`."""

import json
import logging
import platform
import sys
from collections.abc import Callable
from importlib.metadata import version

import click

from mlxserve.api.transport.sockets import listen
from mlxserve.cli.client import Client
from mlxserve.cli.connection import UnknownModel, served_model, typed_model
from mlxserve.cli.help import CommandWithHeadings
from mlxserve.cli.options import current_settings, given_flags, with_settings
from mlxserve.cli.service.command import describe_service
from mlxserve.cli.temporary_server import temporary_server
from mlxserve.config.settings import NAMES, Settings
from mlxserve.config.sources import config_file, load_configuration
from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError, first_line
from mlxserve.models import catalog
from mlxserve.system import host
from mlxserve.system.host import format_bytes

_TRIAL_BUDGET = 8


@with_settings()
@click.command(cls=CommandWithHeadings)
def config(**_flags: object) -> None:
    """Show each setting's value, and where it came from."""
    configuration = load_configuration(given_flags())
    values = configuration.settings.model_dump(mode="json")  # which hides the API key
    path = config_file()
    click.echo(f"# {path}" if path.exists() else f"# {path} (not there yet)")
    for name, value in values.items():
        if name in NAMES:
            _print_setting(name, value, configuration.sources.get(name, "default"))
    for model, section in values["per_model"].items():
        click.echo(f'\n[models."{model}"]')
        for name, value in section.items():
            _print_setting(name, value, str(path))
    for name, preset in configuration.settings.presets.items():
        click.echo(f'\n[presets."{name}"]')
        for key, value in (
            preset.model_dump(exclude={"settings"}, exclude_unset=True) | preset.settings
        ).items():
            _print_setting(key, value, str(path))


def _print_setting(name: str, value: object, source: str) -> None:
    shown = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    assignment = f"{name} = {shown}"
    click.echo(f"{assignment:<52}  # {source}")


@with_settings()
@click.command(cls=CommandWithHeadings, short_help="Check this machine, the set-up and a model.")
def doctor(**_flags: object) -> None:
    """Check this machine and the set-up, and then have the model answer under a small thinking budget."""
    has_blas = host.load_fast_blas()  # before any check imports MLX
    logging.getLogger("mlxserve").setLevel(logging.WARNING)
    settings = current_settings()
    checks: dict[str, Callable[[], str]] = {
        "Chip": _chip,
        "Memory": lambda: format_bytes(host.total_memory()),
        "Metal": lambda: _metal(has_blas),
        "Versions": _versions,
        "Port": lambda: _port(settings),
        "Service": lambda: describe_service() if host.is_macos() else "none, as that needs macOS",
        "Generation": lambda: _generation(settings),
    }
    failures = 0
    for label, check in checks.items():
        try:
            click.echo(f"ok    {label:<11} {check()}")
        except Exception as error:
            click.echo(f"FAIL  {label:<11} {first_line(error)}")
            failures += 1
    sys.exit(1 if failures else 0)


def _chip() -> str:
    from mlxserve.system import macos

    return f"{macos.device_name()} ({platform.machine()}, {platform.system()} {platform.release()})"


def _metal(has_blas: bool) -> str:
    from mlxserve.system import macos

    if working_set := macos.gpu_working_set():
        return f"available, with {format_bytes(working_set)} to work in"
    if host.is_macos():
        raise MlxserveError("not available. It needs Apple Silicon and an arm64 Python, not Rosetta.")
    return f"none here, so MLX runs on the CPU {'with' if has_blas else 'without'} OpenBLAS"


def _versions() -> str:
    packages = ", ".join(f"{name} {version(name)}" for name in ("mlxserve", "mlx", "mlx-lm"))
    return f"{packages}, Python {platform.python_version()}"


def _port(settings: Settings) -> str:
    if health := Client.of(settings).health():
        return f"{settings.port} is served by mlxserve ({health['status']})"
    for listener in listen(settings):
        listener.close()
    return f"{settings.port} is free"


def _name_on_the_running_server(settings: Settings) -> str | None:
    client = Client.of(settings)
    if not client.health():
        return None
    try:
        return str(served_model(client, settings, typed_model())["id"])
    except UnknownModel:
        return None


def _generation(settings: Settings) -> str:
    question = {"role": "user", "content": "What is 2 + 3?"}
    body = {
        "messages": [question],
        "thinking_budget": _TRIAL_BUDGET,
        "reasoning_budget_message": "",
        "thinking_opening_message": "",
        "max_tokens": 32,
    }
    if served := _name_on_the_running_server(settings):
        return _answer_of(Client.of(settings), body | {"model": served})
    if not catalog.locate(settings.model, settings):
        raise MlxserveError(f"{settings.model} is not downloaded. Run: mlxserve pull {settings.model}")
    with temporary_server(settings.key) as client:
        return _answer_of(client, body)


def _answer_of(client: Client, body: Json) -> str:
    reply = client.call("/v1/chat/completions", body)
    if not reply["choices"][0]["message"]["content"].strip():
        raise MlxserveError(f"{reply['model']} gave no answer.")
    thought, speed = reply["thinking"]["tokens"], reply["timings"]["predicted_per_second"]
    said = f"{reply['model']} thought for {thought} tokens of {_TRIAL_BUDGET} and answered, at {speed} tok/s"
    drawbacks = client.call("/v1/status")["drawbacks"].get(reply["model"])
    return f"{said}, but {'; '.join(drawbacks)}" if drawbacks else said
