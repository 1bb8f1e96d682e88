"""From a name and the table to a model, or to the error. No other model ever answers in one's place."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from mlxserve.config.settings import Preset, Settings
from mlxserve.core.encoders import SUGGESTED_MODELS, TASK_NAMES, Task, purpose_of
from mlxserve.errors import RequestError, UnsupportedModel
from mlxserve.models.matching import LONGEST_NAME, matches, without_tag
from mlxserve.models.spec import ModelSpec, Unusable

# Apps send these when the user has chosen no model, or when they take the server for a hosted one.
_STAND_INS: dict[Task, str] = {
    "chat": r"|default|default_model|local-model|(gpt-[3-9]|chatgpt-|claude-|gemini-|codex-).*|o\d(-.*)?",
    "embedding": r"text-embedding-.*|embed-(english|multilingual|v\d).*",
    "rerank": r"rerank-(english|multilingual|v\d).*",
}
_HOSTS = re.compile(r"\A(openai|anthropic|google|cohere)/")


@dataclass(frozen=True)
class Table:
    models: Mapping[str, ModelSpec | Unusable]
    defaults: Mapping[Task, str]
    """The name of each task's default model. Base models count as chat models here."""
    settings: Settings


@dataclass(frozen=True)
class Entry:
    """A model under one of its names: its own, an alias or a preset's."""

    name: str
    model: ModelSpec
    preset: Preset | None = None

    @property
    def spec(self) -> ModelSpec:
        """The model as this name gives it."""
        model = self.model
        return replace(model, settings=model.settings.with_preset(self.preset)) if self.preset else model


def resolve(asked: str | None, task: Task | None, table: Table) -> Entry:
    """With no `task`, a model of any kind will do."""
    typed = without_tag(asked or "")
    if name := own_name(typed, table.settings.presets):
        preset = table.settings.presets[name]
        model = _model(without_tag(preset.model), "chat", table)
        return Entry(name, _checked(model, task), preset)
    model = _model(typed, task, table)
    return Entry(model.name, model)


def exactly(name: str, table: Table) -> ModelSpec:
    if name not in table.models:
        raise _not_found(name, None, table)
    return _checked(table.models[name], None)


def entries(table: Table) -> list[Entry | Unusable]:
    """Every name: the default model's, the presets, the aliases, and then the other models."""
    default, settings = table.defaults["chat"], table.settings
    listed: dict[str, Entry | Unusable] = {}
    for name in (default, *settings.presets, *settings.aliased, *sorted(table.models)):
        if name in settings.presets or name in settings.aliased:
            try:
                listed[name] = replace(resolve(name, None, table), name=name)
            except RequestError as error:
                listed[name] = Unusable(name, error)
        else:
            row = table.models[name]
            listed[name] = Entry(name, row) if isinstance(row, ModelSpec) else row
    return list(listed.values())


def own_name(typed: str, given: Iterable[str]) -> str | None:
    """The key among the config file's aliases or presets that `typed` spells."""
    return next((name for name in given if without_tag(name).casefold() == typed.casefold()), None)


def model_behind(typed: str, settings: Settings) -> str:
    """The model that `default` or a preset's name stands for. Any other name stays as it is."""
    if preset := own_name(without_tag(typed), settings.presets):
        typed = settings.presets[preset].model
    return settings.model if typed in ("", "default") else typed


def stand_in_task(typed: str) -> Task | None:
    """If the name only stands in for a default model, the task that it suggests."""
    name = _HOSTS.sub("", without_tag(typed)[:LONGEST_NAME].casefold())
    return next((task for task, pattern in _STAND_INS.items() if re.fullmatch(pattern, name)), None)


def choose(typed: str, possible: list[str], default: str | None) -> str:
    if len(possible) == 1 or default in possible:
        return default if default in possible else possible[0]
    raise _ambiguous(f"{typed} could be {' or '.join(sorted(possible))}. Give the whole name.")


def _model(typed: str, task: Task | None, table: Table) -> ModelSpec:
    settings, models = table.settings, table.models
    if alias := own_name(typed, settings.aliased):
        typed = settings.aliased[alias]
    if typed in ("", "default"):
        return _default(task or "chat", table)
    # The settings may give a default model as a path, or by a short name.
    typed = next((name for own, name in table.defaults.items() if typed == settings.model_for(own)), typed)
    if typed in models:
        return _checked(models[typed], task)
    groups = list(matches(typed, models, lambda name: getattr(models[name], "quantization", "")))
    default = table.defaults.get(task or "chat")
    is_whole_name = bool(groups) and groups[0][0].casefold() == typed.casefold()
    if not is_whole_name and any(default in group for group in groups):
        groups.insert(0, [str(default)])
    for group in groups:
        if fitting := [name for name in group if _fits(models[name], task)]:
            return _checked(models[choose(typed, fitting, default)], task)
    if suggested := stand_in_task(typed):
        return _default(task or suggested, table)
    if groups:
        return _checked(models[groups[0][0]], task)
    raise _not_found(typed, task, table)


def _default(task: Task, table: Table) -> ModelSpec:
    if name := table.defaults.get(task):
        return _checked(table.models[name], task)
    match _names_for(task, table):
        case []:
            raise _not_found("", task, table)
        case [sole]:
            return _checked(table.models[sole], task)
        case several:
            names = " or ".join(several)
            raise _ambiguous(f"model must be {names}, unless the server has a default: see --{task}-model.")


def _fits(row: ModelSpec | Unusable, task: Task | None) -> bool:
    return isinstance(row, ModelSpec) and task in (None, "chat" if row.task == "base" else row.task)


def _names_for(task: Task | None, table: Table) -> list[str]:
    names = (name for name, row in table.models.items() if _fits(row, task))
    return sorted(names, key=lambda name: (name != table.defaults["chat"], name))


def _checked(row: ModelSpec | Unusable, task: Task | None) -> ModelSpec:
    if isinstance(row, Unusable):
        raise row.error if isinstance(row.error, RequestError) else UnsupportedModel(str(row.error))
    if task is None or _fits(row, task):
        return row
    message = f"{row.name} is not {TASK_NAMES[task]}. It is {purpose_of(row.task)}."
    if not row.encoder:
        message += (
            f" If its files are wrong about that, start the server with it as --{task}-model, "
            f'or write task = "{task}" in its section of the config file.'
        )
    raise RequestError(message, param="model", code="wrong_task")


def _not_found(typed: str, task: Task | None, table: Table) -> RequestError:
    message = (
        f"There is no model {typed[:200]} here."
        if typed
        else f"This route needs {TASK_NAMES[task or 'chat']}."
    )
    if names := _names_for(task, table):
        presets = list(table.settings.presets) if task in (None, "chat") else []
        message += (
            f" There is: {', '.join([*names, *presets])}. `mlxserve pull` fetches others. To give one this "
            f'name too, write aliases = ["{typed[:200]}"] under [models."{names[0]}"] in the config file.'
        )
    else:
        message += f" To get one, run: mlxserve pull {SUGGESTED_MODELS.get(task or 'chat', 'PUBLISHER/NAME')}"
    return RequestError(message, param="model", code="model_not_found", status=404)


def _ambiguous(message: str) -> RequestError:
    return RequestError(message, param="model", code="ambiguous_model")
