"""The command line and variables that start an agent: its `Setup`, filled in for one `Target`."""

import itertools
import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from string import Template
from typing import Any
from urllib.parse import urlsplit

from mlxserve.cli.launch.agents import Agent, Number
from mlxserve.cli.launch.target import Target
from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError

USERS_KEY_VARIABLE = "MLXSERVE_API_KEY"
_NO_KEY = "none"  # with an empty one, an agent asks the user to sign in
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")


@dataclass(frozen=True)
class Invocation:
    words: list[str]
    variables: dict[str, str]
    """Without the key, so that they can be shown."""
    key_variable: str

    def environment(self, inherited: Mapping[str, str], key: str | None) -> dict[str, str]:
        return {**inherited, **self.variables, self.key_variable: key or _NO_KEY}

    def as_shell(self, *, needs_key: bool) -> str:
        key = f'"${USERS_KEY_VARIABLE}"' if needs_key else _NO_KEY
        lines = [f"{name}={shlex.quote(value)}" for name, value in self.variables.items()]
        return " \\\n".join([f"{self.key_variable}={key}", *lines, shlex.join(self.words)])


def invocation_of(
    agent: Agent, target: Target, arguments: Sequence[str], inherited: Mapping[str, str]
) -> Invocation:
    setups = [agent.setup, *(more for limit, more in agent.below_context.items() if target.context < limit)]
    fields = asdict(target)
    words = _filled([word for setup in setups for word in setup.arguments], fields)
    variables = _filled({name: value for setup in setups for name, value in setup.variables.items()}, fields)
    for name, value in variables.items():
        if isinstance(value, dict):
            variables[name] = _as_json(_merged(_inherited_table(name, inherited), value), target.model)
    variables |= _proxy_exemption(target.url, inherited)
    words += _with_flags_first(arguments, agent.leading_flags)
    return Invocation([agent.program, *words], variables, agent.key_variable)


def table_variables(agent: Agent) -> list[str]:
    """The variables that hold a JSON object. If the user has set one, ours is merged into it."""
    return [name for name, value in agent.setup.variables.items() if isinstance(value, dict)]


def _with_flags_first(arguments: Sequence[str], flags: Sequence[str]) -> list[str]:
    """Move each of `flags` to the front, with its value. What follows -- stays where it is."""
    first: list[str] = []
    rest: list[str] = []
    with_value = tuple(f"{flag}=" if flag.startswith("--") else flag for flag in flags)
    words = iter(arguments)
    for word in words:
        if word == "--":
            rest += [word, *words]
        elif word in flags:
            first += [word, *itertools.islice(words, 1)]
        elif word.startswith(with_value):
            first.append(word)
        else:
            rest.append(word)
    return first + rest


def _filled(value: Any, fields: Json) -> Any:
    """Replace each $name. Text that names a field which is None gives None, and lists and dicts drop it."""
    match value:
        case Number(name):
            return fields[name]
        case str():
            text = Template(value)
            return None if None in map(fields.get, text.get_identifiers()) else text.substitute(fields)
        case list():
            return [new for item in value if (new := _filled(item, fields)) is not None]
        case dict():
            return {key: new for key, item in value.items() if (new := _filled(item, fields)) is not None}
    return value


def _inherited_table(name: str, inherited: Mapping[str, str]) -> Json:
    """It may hold the user's permission rules, so it is added to and not replaced."""
    try:
        table = json.loads(inherited.get(name) or "{}")
    except ValueError:
        table = None
    if not isinstance(table, dict):
        raise MlxserveError(f"{name} is set, but not to a plain JSON object, so nothing can be added to it.")
    return table


def _merged(base: Any, over: Any) -> Any:
    if isinstance(base, dict) and isinstance(over, dict):
        return base | {key: _merged(base.get(key), value) for key, value in over.items()}
    return over


def _as_json(table: Json, model: str) -> str:
    """OpenCode expands {env:NAME} and {file:PATH} before it parses, so escape those in the model's name."""
    name = json.dumps(model)[1:-1]
    escaped = re.sub(r"\{(?=env:|file:)", r"\\u007b", name)
    return json.dumps(table, separators=(",", ":")).replace(name, escaped)


def _proxy_exemption(url: str, inherited: Mapping[str, str]) -> dict[str, str]:
    """An agent may send even a request for localhost to the user's proxy."""
    if not any(value and name.lower() in _PROXY_VARIABLES for name, value in inherited.items()):
        return {}
    exempt = inherited.get("no_proxy") or inherited.get("NO_PROXY")
    hosts = "*" if exempt == "*" else ",".join(filter(None, [exempt, urlsplit(url).hostname]))
    return {"no_proxy": hosts, "NO_PROXY": hosts}
