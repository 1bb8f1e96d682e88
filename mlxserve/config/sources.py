"""One configuration: flags over MLXSERVE_* variables over the TOML file over the defaults."""

import difflib
import os
import re
import tempfile
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit
from pydantic import ValidationError

from mlxserve.config.settings import (
    MODEL_SETTINGS,
    NAMES,
    SECRETS,
    SECTION_ONLY,
    SERVER_WIDE,
    Settings,
    flag_name,
    is_repeatable,
)
from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError
from mlxserve.system.host import decode_text, state_folder

FORMAT_VERSION = 1
_PREFIX = "MLXSERVE_"
_PATHS = ("cache_dir", "chat_template", "hostfile", "models_dir")


@dataclass(frozen=True)
class Configuration:
    settings: Settings
    sources: dict[str, str]
    """Where each value that is not a default came from."""


def config_file() -> Path:
    return state_folder("config") / "config.toml"


def load_configuration(
    flags: Json, defaults: Json | None = None, variables: Json | None = None
) -> Configuration:
    path = config_file()
    text = _read_text(path)
    stored = _parse(text, path)
    sections = stored.pop("models", {})
    if not isinstance(sections, dict) or not all(isinstance(section, dict) for section in sections.values()):
        raise MlxserveError(
            f'{_place(path, text, "models")}: a model\'s section is written [models."its/name"].'
        )
    from_file = _known(stored, NAMES, path, text)
    overriding = (environment() if variables is None else variables) | flags
    sources = {name: _place(path, text, name) for name in from_file}
    sources |= {name: flag_name(name) if name in flags else _PREFIX + name.upper() for name in overriding}

    values = (defaults or {}) | from_file | overriding
    _checked(values, sources)
    per_model = {}
    for model, section in sections.items():
        own = _known(section, [*(NAMES - SERVER_WIDE), *SECTION_ONLY], path, text, model)
        _checked(values | own, sources | {name: _place(path, text, name, model) for name in own})
        per_model[model] = {name: value for name, value in own.items() if name not in overriding}
    return Configuration(_checked(values | {"per_model": per_model}, sources), sources)


def environment() -> Json:
    given = {name: value for name in NAMES if (value := os.environ.get(_PREFIX + name.upper()))}
    return {name: value.split(",") if is_repeatable(name) else value for name, value in given.items()}


def save_settings(values: Json, settings: Settings, model_name: str) -> None:
    """Add to the file, keeping its comments. Paths become absolute, since a service starts elsewhere."""
    path = config_file().resolve()
    document = tomlkit.parse(_straightened(_read_text(path)))
    document.setdefault("version", FORMAT_VERSION)
    section = document.get("models", {}).get(model_name, {})
    typed = settings.model_dump(mode="json")
    for name, given in values.items():
        has_unit = name.endswith(("_size", "_unload")) and not str(given).isdigit()
        keeps_spelling = has_unit or name in (*SECRETS, "chat_template_kwargs")
        value = given if keeps_spelling else _absolute(name, typed[name], Path.cwd())
        # The model's own section would beat the top of the file, where the flag had beaten both.
        table = section if any(key.replace("-", "_") == name for key in section) else document
        table[next((key for key in table if key.replace("-", "_") == name), name)] = value
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, delete=False) as file:
            file.write(tomlkit.dumps(document))  # readable by the owner only, as it may hold the API key
        Path(file.name).replace(path)
    except OSError as error:
        raise MlxserveError(f"Cannot write {path}: {error.strerror}.") from None


def _read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except OSError as error:
        raise MlxserveError(f"Cannot read {path}: {error.strerror}.") from None
    if raw.startswith(b"{\\rtf"):
        raise MlxserveError(
            f"{path} is rich text. In TextEdit, choose Format, Make Plain Text, and save it again."
        )
    try:
        text = decode_text(raw)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise MlxserveError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None
    return re.sub(r"\r\n?", "\n", text)


def _straightened(text: str) -> str:
    """Undo what a word processor does to quotes and spaces, but only on lines that TOML cannot read."""
    lines = text.split("\n")
    for _ in lines:
        try:
            tomllib.loads("\n".join(lines))
            break
        except tomllib.TOMLDecodeError as error:
            number = re.search(r"at line (\d+)", str(error))
            index = int(number[1]) - 1 if number else len(lines) - 1
            line = re.sub("[“”„]", '"', lines[index].replace("\xa0", " "))
            line = re.sub(r"(?<!\w)[‘’]|[‘’](?!\w)", "'", line)
            if line == lines[index]:
                break
            lines[index] = line
    return "\n".join(lines)


def _parse(text: str, path: Path) -> Json:
    try:
        stored = tomllib.loads(_straightened(text))
    except tomllib.TOMLDecodeError as error:
        hint = " Text needs quotes, and true and false are in lower case."
        raise MlxserveError(f"{path}: {error}.{hint if 'Invalid value' in str(error) else ''}") from None
    if (version := stored.pop("version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise MlxserveError(
            f"{path} has format version {version}; this mlxserve reads version {FORMAT_VERSION}."
        )
    return stored


def _known(table: Json, names: Iterable[str], path: Path, text: str, model: str | None = None) -> Json:
    values, names = {}, list(names)
    for key, value in table.items():
        name = key.replace("-", "_")
        if name in names:
            listed = [value] if is_repeatable(name) and isinstance(value, str) else value
            values[name] = _absolute(name, listed, path.parent)
        elif name in NAMES:
            raise MlxserveError(
                f"{_place(path, text, name, model)}: {key} belongs above the first [models] section."
            )
        else:
            nearest = difflib.get_close_matches(name.lower(), names, 1, 0.5)
            advice = f"Did you mean {nearest[0]}?" if nearest else "`mlxserve config` lists the keys."
            raise MlxserveError(f"{_place(path, text, name, model)}: there is no key {key}. {advice}")
    return values


def _absolute(name: str, value: Any, base: Path) -> Any:
    if isinstance(value, list):
        return [_absolute(name, item, base) for item in value]
    if isinstance(value, str) and name in (*_PATHS, *MODEL_SETTINGS):
        located = base / os.path.expanduser(value)  # noqa: PTH111 (it does not raise for an unknown user)
        return os.path.normpath(located) if name in _PATHS or (value and located.is_dir()) else value
    return value


def _place(path: Path, text: str, name: str, model: str | None = None) -> str:
    section = model and re.search(rf"^\s*\[models\..?{re.escape(model)}.?\]", text, re.MULTILINE)
    key = re.compile(rf"^[ \t\[]*{re.escape(name).replace('_', '[-_]')}\b", re.MULTILINE)
    found = key.search(text, section.end() if section else 0)
    return f"{path}, line {text.count(chr(10), 0, found.start()) + 1}" if found else str(path)


def _checked(values: Json, sources: Mapping[str, str]) -> Settings:
    try:
        return Settings(**values)
    except ValidationError as failure:
        error = failure.errors()[0]
        problem = error["msg"].removeprefix("Value error, ")
        if not error["loc"]:
            raise MlxserveError(f"{problem}.") from None
        name = str(error["loc"][0])
        source, value = sources.get(name, name), "" if name in SECRETS else f" {error['input']}"
        label = source if source.startswith(("-", _PREFIX)) else f"{source}: {name}"
        raise MlxserveError(f"{label}{value}: {problem}.") from None
