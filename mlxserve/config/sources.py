"""Reading and saving settings. A flag beats an MLXSERVE_* variable, which beats the config file."""

import contextlib
import difflib
import os
import re
import tempfile
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import tomlkit
from pydantic import ValidationError

from mlxserve.config.settings import (
    DEFAULT_MODEL_ONLY,
    MODEL_SETTINGS,
    NAMES,
    PER_REQUEST,
    SECRETS,
    SECTION_ONLY,
    SERVER_WIDE,
    Preset,
    Settings,
    flag_name,
    is_repeatable,
    variable_name,
)
from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError
from mlxserve.system.host import decode_text, state_folder

FORMAT_VERSION = 1
_PATHS = ("adapter_path", "cache_dir", "chat_template", "hostfile", "models_dir")
_WITH_UNITS = ("cache_size", "disk_cache_size", "expert_cache_size", "memory_limit", "idle_unload")
_HEADERS = {
    "models": 'a model\'s section is written [models."its/name"]',
    "presets": "a preset is written [presets.its_name]",
}
_KEYS = {
    "": NAMES,
    "models": (NAMES - SERVER_WIDE).union(SECTION_ONLY),
    "presets": PER_REQUEST | {"model", "system", "stop"},
}

Shape = TypeVar("Shape", Settings, Preset)


@dataclass(frozen=True)
class Configuration:
    settings: Settings
    sources: dict[str, str]
    """Where each value that is not a default came from."""


def config_file() -> Path:
    return state_folder("config") / "config.toml"


def config_contents() -> bytes | None:
    """Only to tell whether the file has changed. None if it cannot be read."""
    with contextlib.suppress(OSError):
        return config_file().read_bytes()
    return None


def load_configuration(
    flags: Json, defaults: Json | None = None, variables: Json | None = None
) -> Configuration:
    """`defaults` replace the built-in ones, and `variables` replace this process's environment."""
    file = _ConfigFile(config_file())
    from_file = file.values()
    overriding = (environment() if variables is None else variables) | flags
    sources = file.places_of(from_file)
    sources |= {name: flag_name(name) if name in flags else variable_name(name) for name in overriding}
    values = (defaults or {}) | from_file | overriding
    _validate(Settings, values, sources)  # first alone, so that an error here is not blamed on a section

    per_model, hidden = {}, set(overriding).difference(DEFAULT_MODEL_ONLY)
    for model in file.sections["models"]:
        own = file.values("models", model)
        _validate(Settings, values | own, sources | file.places_of(own, "models", model))
        per_model[model] = {name: own[name] for name in own if name not in hidden}
    presets = {name: _preset(file, name) for name in file.sections["presets"]}
    whole = values | {"per_model": per_model, "presets": presets, "overridden": set(overriding)}
    settings = _validate(Settings, whole, sources)
    _check_names_differ(settings, config_file())
    return Configuration(settings, sources)


def _preset(file: "_ConfigFile", name: str) -> Preset:
    own = file.values("presets", name)
    places, settings = (
        file.places_of(own, "presets", name),
        {key: own.pop(key) for key in PER_REQUEST & own.keys()},
    )
    _validate(Settings, settings, places)
    return _validate(Preset, own | {"settings": settings}, places)


def _check_names_differ(settings: Settings, path: Path) -> None:
    taken = {"", "default", *(alias.removesuffix(":latest").casefold() for alias in settings.aliased)}
    for name in settings.presets:
        if (plain := name.removesuffix(":latest").casefold()) in taken:
            raise MlxserveError(f"{path}: a preset cannot be named {name!r}, since that name is taken.")
        taken.add(plain)


def environment() -> Json:
    """The settings that variables give. An empty variable counts as unset."""
    given = {name: value for name in NAMES if (value := os.environ.get(variable_name(name)))}
    return {name: value.split(",") if is_repeatable(name) else value for name, value in given.items()}


def save_settings(values: Json, settings: Settings, model_name: str) -> None:
    """Add `values` to the file, keeping its comments. `settings` has the same values, validated."""
    path = config_file().resolve()
    document = tomlkit.parse(_with_plain_quotes(_read_text(path)))
    document.setdefault("version", FORMAT_VERSION)
    section = document.get("models", {}).get(model_name, {})
    validated = settings.model_dump(mode="json")
    for name, given in values.items():
        # A section beats the top of the file, so a key that the model's section has is changed there.
        table = section if _key_for(name, section) else document
        table[_key_for(name, table) or name] = _value_to_save(name, given, validated[name])
    _write_text(path, tomlkit.dumps(document))


class _ConfigFile:
    """The parsed file. It keeps the text too, so that an error can name its line."""

    def __init__(self, path: Path) -> None:
        self._path, self._text = path, _read_text(path)
        self._top = _parse(self._text, path)
        self.sections: dict[str, dict[str, Json]] = {kind: self._top.pop(kind, {}) for kind in _HEADERS}
        for kind, sections in self.sections.items():
            if not _is_table_of_tables(sections):
                raise MlxserveError(f"{self._place_of(kind)}: {_HEADERS[kind]}.")

    def values(self, kind: str = "", section: str = "") -> Json:
        """The settings in a section, or at the top of the file. Raises for a key that cannot be there."""
        values = {}
        for key, value in (self.sections[kind][section] if kind else self._top).items():
            name = key.replace("-", "_")
            if name not in _KEYS[kind]:
                raise MlxserveError(f"{self._place_of(name, kind, section)}: {_explain_bad_key(key, kind)}")
            if (name == "stop" or is_repeatable(name)) and isinstance(value, str):
                value = [value]
            # A preset's model is a name, as in a request.
            values[name] = (
                value if kind == "presets" else _with_absolute_paths(name, value, self._path.parent)
            )
        return values

    def places_of(self, names: Iterable[str], kind: str = "", section: str = "") -> dict[str, str]:
        return {name: self._place_of(name, kind, section) for name in names}

    def _place_of(self, name: str, kind: str = "", section: str = "") -> str:
        """The file and, if it can be found, the line on which a key stands."""
        header = kind and re.search(rf"^\s*\[{kind}\..?{re.escape(section)}.?\]", self._text, re.MULTILINE)
        either_spelling = re.escape(name).replace("_", "[-_]")
        key = re.compile(rf"^[ \t\[]*{either_spelling}(?![\w-])", re.MULTILINE)
        if not (found := key.search(self._text, header.end() if header else 0)):
            return str(self._path)
        line = self._text.count("\n", 0, found.start()) + 1
        return f"{self._path}, line {line}"


def _is_table_of_tables(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(inner, dict) for inner in value.values())


def _explain_bad_key(key: str, kind: str) -> str:
    name = key.replace("-", "_")
    if kind == "presets" and name in _KEYS["models"]:
        return (
            f"{key} applies when a model loads, and a preset shares its model. Put it in a [models] section."
        )
    if name in NAMES:
        return f"{key} belongs above the first [{kind}] section."
    nearest = difflib.get_close_matches(name.lower(), list(_KEYS[kind]), n=1, cutoff=0.5)
    advice = f"Did you mean {nearest[0]}?" if nearest else "`mlxserve config` lists the keys."
    return f"there is no key {key}. {advice}"


def _key_for(name: str, table: Iterable[str]) -> str | None:
    """The key as the file spells it, which may be with hyphens."""
    return next((key for key in table if key.replace("-", "_") == name), None)


def _value_to_save(name: str, given: Any, validated: Any) -> Any:
    # "4GB" reads better than a count of bytes, a validated secret is masked, and TOML lacks JSON's null.
    has_unit = name in _WITH_UNITS and not str(given).isdigit()
    if has_unit or name in (*SECRETS, "chat_template_kwargs"):
        return given
    return _with_absolute_paths(name, validated, Path.cwd())  # the service starts in another folder


def _write_text(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Only its owner can read a temporary file, which matters because it may hold the API key.
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, delete=False) as file:
            file.write(text)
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


def _with_plain_quotes(text: str) -> str:
    """Undo what a word processor does to quotes and spaces, but only on lines that TOML cannot read."""
    lines = text.split("\n")
    for _ in lines:  # each round repairs one line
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
        stored = tomllib.loads(_with_plain_quotes(text))
    except tomllib.TOMLDecodeError as error:
        hint = " Text needs quotes, and true and false are in lower case."
        raise MlxserveError(f"{path}: {error}.{hint if 'Invalid value' in str(error) else ''}") from None
    if (version := stored.pop("version", FORMAT_VERSION)) not in (FORMAT_VERSION, str(FORMAT_VERSION)):
        raise MlxserveError(
            f"{path} has format version {version!r}; this mlxserve reads version {FORMAT_VERSION}."
        )
    return stored


def _with_absolute_paths(name: str, value: Any, base: Path) -> Any:
    """A model's name counts as a path only if there is such a folder."""
    if isinstance(value, list):
        return [_with_absolute_paths(name, item, base) for item in value]
    if not isinstance(value, str) or name not in (*_PATHS, *MODEL_SETTINGS):
        return value
    path = base / os.path.expanduser(value)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    is_path = name in _PATHS or (value and path.is_dir())
    return os.path.normpath(path) if is_path else value


def _validate(shape: type[Shape], values: Json, sources: Mapping[str, str]) -> Shape:
    """Raises an error that names the flag, the variable or the line of the first bad value."""
    try:
        return shape(**values)
    except ValidationError as failure:
        error = failure.errors()[0]
    problem = error["msg"].removeprefix("Value error, ")
    if not error["loc"]:  # several settings disagree
        raise MlxserveError(f"{problem}.")
    name = str(error["loc"][0])
    source = sources.get(name, name)
    label = source if source in (flag_name(name), variable_name(name)) else f"{source}: {name}"
    value = "" if name in SECRETS else f" {error['input']}"
    raise MlxserveError(f"{label}{value}: {problem}.")
