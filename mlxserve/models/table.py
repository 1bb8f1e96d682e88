"""The one table of models, which the server and the command line both ask."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from functools import cached_property

from mlxserve.config.settings import Settings
from mlxserve.core.encoders import ENCODER_TASKS, Task
from mlxserve.errors import MlxserveError, first_line
from mlxserve.models import catalog, names
from mlxserve.models.catalog import Source
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.matching import matches
from mlxserve.models.names import Entry, Table
from mlxserve.models.spec import FindObstacle, ModelSpec, Unusable, describe

log = logging.getLogger(__name__)

DEFAULT_TASKS: tuple[Task, ...] = ("chat", *ENCODER_TASKS)


class ModelTable:
    """Each question reads the disk anew, but which models are the defaults is settled once."""

    def __init__(self, settings: Settings, find_obstacle: FindObstacle | None = None) -> None:
        self.settings, self._find_obstacle = settings, find_obstacle
        self._defaults: dict[Task, Source] = {}
        for task in DEFAULT_TASKS:
            if typed := settings.model_for(task):
                self._defaults[task] = self._source_of_default(typed)

    @property
    def default_name(self) -> str:
        return self._defaults["chat"].name

    def resolve(
        self, asked: str | None, task: Task | None, loaded: Mapping[str, ModelSpec] | None = None
    ) -> Entry:
        """A model in `loaded` is taken as it is there, whatever has become of its files."""
        return names.resolve(asked, task, self._table(loaded or {}))

    def spec_of(self, name: str) -> ModelSpec:
        """The model with this very name, as its files are now."""
        return names.exactly(name, self._table({}))

    def entries(self, loaded: Mapping[str, ModelSpec] | None = None) -> list[Entry | Unusable]:
        return names.entries(self._table(loaded or {}))

    def settings_for(self, name: str) -> Settings:
        return self.settings.for_model(name, is_default=name == self.default_name)

    def describe(self, checkpoint: Checkpoint, settings: Settings | None = None) -> ModelSpec:
        """`settings` replace the model's own."""
        given = (
            task for task in ENCODER_TASKS if self._defaults.get(task, Source("")).name == checkpoint.name
        )
        return describe(
            checkpoint, settings or self.settings_for(checkpoint.name), self._find_obstacle, next(given, None)
        )

    def row(self, source: Source) -> ModelSpec | Unusable:
        try:
            return self.describe(catalog.read(source, self.settings))
        except MlxserveError as error:
            return Unusable(source.name, error)
        except Exception as error:  # one odd folder must not spoil a listing
            return Unusable(source.name, MlxserveError(f"Cannot read {source.name}: {first_line(error)}"))

    def warn_of_unused_settings(self) -> None:
        catalog.warn_of_missing_folders(self.settings)
        here = self._table({}).models
        for section in self.settings.per_model:
            if section != self.settings.model and section not in here:
                close = next(matches(section, here), None)
                advice = f"Did you mean {close[0]}?" if close else "`mlxserve list` shows the names."
                log.warning(
                    "The config file has a section for %s, which is not a model here. %s", section, advice
                )
        for name in self.settings.presets:
            try:
                self.resolve(name, None)
            except MlxserveError as error:
                log.warning("The preset %s cannot be used. %s", name, error)

    def _table(self, loaded: Mapping[str, ModelSpec]) -> Table:
        defaults = {task: source.name for task, source in self._defaults.items()}
        return Table(_Rows(self, list(self._defaults.values()), loaded), defaults, self.settings)

    def _source_of_default(self, typed: str) -> Source:
        source = Source(typed)
        with contextlib.suppress(MlxserveError):  # fetching it says why
            source = catalog.source_of(typed, self.settings)
        if source.folder and any(
            each.name == source.name and each != source for each in self._defaults.values()
        ):
            return Source(f"{source.folder.parent.name}/{source.name}", source.folder)
        return source


class _Rows(Mapping[str, ModelSpec | Unusable]):
    """The disk is read only as far as a question needs, so a request for a loaded model reads none of it."""

    def __init__(self, table: ModelTable, defaults: list[Source], loaded: Mapping[str, ModelSpec]) -> None:
        self._table, self._defaults = table, {source.name: source for source in defaults}
        self._known: dict[str, ModelSpec | Unusable] = dict(loaded)

    @cached_property
    def _sources(self) -> dict[str, Source]:
        return catalog.sources(self._table.settings) | self._defaults

    def __getitem__(self, name: str) -> ModelSpec | Unusable:
        if name not in self._known:
            self._known[name] = self._table.row(self._defaults.get(name) or self._sources[name])
        return self._known[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources | self._known)

    def __len__(self) -> int:
        return len(self._sources | self._known)
