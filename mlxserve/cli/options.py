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

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def with_settings(*names: str) -> Callable[[C], C]:
    """Give a command the flags of these settings, or of all."""

    def decorate(command: C) -> C:
        command.params += map(_option, names or (name for name in Settings.model_fields if name in NAMES))
        return command

    return decorate


def _option(name: str) -> click.Option:
    field, flag, heading = Settings.model_fields[name], flag_name(name), _heading(name)
    text, kind = field.description, _value_type(_TYPES[name])
    if kind is bool:
        both = flag if name.startswith("no_") else f"{flag}/--no-{flag[2:]}"
        # Turning off what is off by default only overrides the config file, so the help leaves that out.
        is_off = field.default is False
        return GroupedOption(
            [both, name], heading=heading, hides_negative=is_off, is_flag=True, default=None, help=text
        )
    metavar, choices = _METAVARS_BY_NAME.get(name) or _metavar(kind), _choices(kind)

    def complete(_context: click.Context, _option: click.Parameter, typed: str) -> list[CompletionItem]:
        if metavar in ("PATH", "MODEL"):
            return [CompletionItem(typed, type="file")]
        return [CompletionItem(choice) for choice in choices if choice.startswith(typed)]

    return GroupedOption(
        [flag, name],
        heading=heading,
        multiple=is_repeatable(name),
        metavar=f"[{'|'.join(choices)}]" if choices else metavar,
        help=f"{text} [default: {field.default}]" if field.default and not field.default_factory else text,
        shell_complete=complete,
    )


def _heading(name: str) -> str:
    names = list(Settings.model_fields)
    return next(_HEADINGS[earlier] for earlier in names[names.index(name) :: -1] if earlier in _HEADINGS)


def _value_type(kind: Any) -> Any:
    """The type of one value, where a setting may be unset or repeated."""
    is_wrapped = typing.get_origin(kind) in (typing.Union, types.UnionType, tuple)
    return typing.get_args(kind)[0] if is_wrapped else kind


def _bare(kind: Any) -> Any:
    return typing.get_args(kind)[0] if typing.get_origin(kind) is typing.Annotated else kind


def _metavar(kind: Any) -> str:
    return _METAVARS_BY_TYPE.get(kind) or _METAVARS_BY_TYPE.get(_bare(kind), "TEXT")


def _choices(kind: Any) -> list[str]:
    is_literal = typing.get_origin(_bare(kind)) is typing.Literal
    return list(map(str, typing.get_args(_bare(kind)))) if is_literal else []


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
