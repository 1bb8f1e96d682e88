"""A flag for each setting. Values stay text until Settings checks them."""

import typing
from collections.abc import Callable
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from mlxserve.config.settings import NAMES, Settings, flag_name, is_repeatable
from mlxserve.config.sources import load_configuration

C = TypeVar("C", bound=click.Command)


def with_settings(*names: str) -> Callable[[C], C]:
    """Give a command the flags of these settings, or of all."""

    def decorate(command: C) -> C:
        command.params += map(_option, names or (name for name in Settings.model_fields if name in NAMES))
        return command

    return decorate


def _option(name: str) -> click.Option:
    field, flag = Settings.model_fields[name], flag_name(name)
    text = field.description
    if bool in (field.annotation, *typing.get_args(field.annotation)):
        both = flag if name.startswith("no_") else f"{flag}/--no-{flag[2:]}"
        return click.Option([both, name], is_flag=True, default=None, help=text)
    shown = f"{text} [default: {field.default}]" if field.default and not field.default_factory else text
    return click.Option([flag, name], multiple=is_repeatable(name), metavar="VALUE", help=shown)


def given_flags() -> dict[str, Any]:
    """The settings on the command line, before the subcommand or after it."""
    context: click.Context | None = click.get_current_context()
    given: dict[str, Any] = {}
    while context:
        for name, value in context.params.items():
            if name in NAMES and context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
                given.setdefault(name, value)
        context = context.parent
    return given


def current_settings() -> Settings:
    return load_configuration(given_flags()).settings
