"""A flag for each setting. Values stay text until Settings checks them."""

import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

import click
from click.core import ParameterSource
from click.shell_completion import CompletionItem

from mlxserve.cli.help import GroupedOption
from mlxserve.config import values
from mlxserve.config.settings import MODEL_SETTINGS, NAMES, Settings, flag_name, is_repeatable
from mlxserve.config.sources import load_configuration

C = TypeVar("C", bound=click.Command)

# Each heading begins at this setting, in the order that Settings has them.
_HEADINGS = {
    "model": "Models",
    "thinking": "Thinking",
    "context_size": "Replies",
    "chat_template": "Templates",
    "prefill_size": "Speed",
    "kv_bits": "Memory",
    "cache_size": "Prompt cache",
    "host": "Network",
    "shard": "Several Macs",
}
_METAVARS_BY_NAME = {
    **dict.fromkeys(MODEL_SETTINGS, "MODEL"),
    "host": "ADDRESS",
    "allow_host": "NAME",
    "allow_origin": "URL",
    "api_key": "KEY",
    "cluster_key": "KEY",
}
_METAVARS_BY_TYPE = {
    values.Size: "SIZE",
    values.Duration: "DURATION",
    values.Location: "PATH",
    values.Variables: "JSON",
    int: "N",
    float: "NUMBER",
}
_TYPES = typing.get_type_hints(Settings, include_extras=True)

ORDERED_NAMES = tuple(name for name in Settings.model_fields if name in NAMES)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def with_settings(*names: str) -> Callable[[C], C]:
    """Give a command the flags of these settings, or of all."""

    def decorate(command: C) -> C:
        command.params += map(option_for, names or ORDERED_NAMES)
        return command

    return decorate


def option_for(name: str) -> GroupedOption:
    return _switch(name) if _value_type(_TYPES[name]) is bool else _option_with_value(name)


def choices_of(name: str) -> list[str]:
    """The values that a setting can have, if there are only a few."""
    kind = _without_metadata(_value_type(_TYPES[name]))
    return list(map(str, typing.get_args(kind))) if typing.get_origin(kind) is typing.Literal else []


def _switch(name: str) -> GroupedOption:
    field, flag = Settings.model_fields[name], flag_name(name)
    both_forms = flag if name.startswith("no_") else f"{flag}/--no-{flag[2:]}"
    return GroupedOption(
        [both_forms, name],
        heading=_heading(name),
        # Turning off what is off by default only overrides the config file, so the help leaves that out.
        hides_negative=field.default is False,
        is_flag=True,
        default=None,
        help=field.description,
    )


def _option_with_value(name: str) -> GroupedOption:
    field, choices = Settings.model_fields[name], choices_of(name)
    metavar = f"[{'|'.join(choices)}]" if choices else _metavar(name)
    shows_default = field.default and not field.default_factory

    def complete(_context: click.Context, _option: click.Parameter, typed: str) -> list[CompletionItem]:
        if metavar in ("PATH", "MODEL"):
            return [CompletionItem(typed, type="file")]
        return [CompletionItem(choice) for choice in choices if choice.startswith(typed)]

    return GroupedOption(
        [flag_name(name), name],
        heading=_heading(name),
        multiple=is_repeatable(name),
        metavar=metavar,
        help=f"{field.description} [default: {field.default}]" if shows_default else field.description,
        shell_complete=complete,
    )


def _heading(name: str) -> str:
    so_far = ORDERED_NAMES[: ORDERED_NAMES.index(name) + 1]
    return next(_HEADINGS[earlier] for earlier in reversed(so_far) if earlier in _HEADINGS)


def _value_type(kind: Any) -> Any:
    """The type of one value, where a setting may be unset or repeated."""
    is_wrapped = typing.get_origin(kind) in (typing.Union, types.UnionType, tuple)
    return typing.get_args(kind)[0] if is_wrapped else kind


def _without_metadata(kind: Any) -> Any:
    return typing.get_args(kind)[0] if typing.get_origin(kind) is typing.Annotated else kind


def _metavar(name: str) -> str:
    """The word that stands for a flag's value in the help."""
    kind = _value_type(_TYPES[name])
    by_type = _METAVARS_BY_TYPE.get(kind) or _METAVARS_BY_TYPE.get(_without_metadata(kind), "TEXT")
    return _METAVARS_BY_NAME.get(name, by_type)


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
