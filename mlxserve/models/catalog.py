"""What lies on this disk. A request can choose among it, but never download or name a path."""

import contextlib
import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mlxserve.config.settings import Settings
from mlxserve.errors import MlxserveError, RequestError, UnsupportedModel
from mlxserve.models import hub, hub_cache, shards
from mlxserve.models.checkpoint import ADAPTER_CONFIG, Checkpoint, read_json
from mlxserve.models.matching import matches, without_tag
from mlxserve.models.names import choose, own_name
from mlxserve.models.spec import quantization_of

log = logging.getLogger(__name__)

_DEPTHS = ("*/*/", "*/", "")
_SIGNS_OF_A_MODEL = ("config.json", ADAPTER_CONFIG, "*.gguf")


class Source(NamedTuple):
    name: str
    folder: Path | None = None
    """None for a Hugging Face id, whose folder changes with each update."""


class NotDownloaded(RequestError):
    def __init__(self, hub_id: str, subject: str) -> None:
        message = f"{subject} is not downloaded, or only in part. Run: mlxserve pull {hub_id}"
        super().__init__(message, param="model", code="model_not_found", status=404)
        self.hub_id = hub_id


def sources(settings: Settings) -> dict[str, Source]:
    """This only lists folders, and reads no file."""
    found: dict[str, Source] = {}
    for source in [*_in_models_folders(settings), *map(Source, hub_cache.repository_names())]:
        found.setdefault(source.name, source)
    return found


def source_of(typed: str, settings: Settings) -> Source:
    """What the user means by a model on the command line or in the settings, where it may be a path too.

    There `publisher/name` means that very repository, since it can be downloaded.
    """
    if alias := own_name(without_tag(typed), settings.aliased):
        typed = settings.aliased[alias]
    here = sources(settings)
    if typed in here and here[typed].folder:
        return here[typed]
    if (path := Path(typed).expanduser()).exists():
        # A model in a models folder keeps the name that it has there, or it would be loaded twice.
        same = (each for each in here.values() if each.folder and each.folder.resolve() == path.resolve())
        return next(same, Source(path.resolve().name, path.absolute()))
    if path.is_absolute():
        raise MlxserveError(f"There is no folder {typed}. If it is on another disk, is that mounted?")
    if "/" in (typed := without_tag(typed)):
        here = {name: source for name, source in here.items() if name.casefold() == typed.casefold()}
    return _closest(typed, here, settings) or Source(typed)


def read(source: Source, settings: Settings) -> Checkpoint:
    folder = source.folder or hub_cache.whole_snapshot(source.name)
    if not (folder and (folder / "config.json").exists()):
        _refuse_gguf(source)
    if not folder:
        hub.check_id(source.name)
        raise NotDownloaded(source.name, source.name)
    if not (folder / "config.json").exists() and (folder / ADAPTER_CONFIG).exists():
        return _base_of(folder, settings).with_adapter(folder, source.name)
    return Checkpoint.read(source.name, folder)


def locate(typed: str, settings: Settings) -> Checkpoint | None:
    """None for a model that is not downloaded."""
    try:
        return read(source_of(typed, settings), settings)
    except NotDownloaded:
        return None


def fetch(typed: str, settings: Settings) -> Checkpoint:
    """Download the model, or an adapter's base, only if it is not here already."""
    source = source_of(typed, settings)
    with_code = settings.for_model(source.name).trust_remote_code
    try:
        checkpoint = read(source, settings)
    except NotDownloaded as error:
        hub.obtain(error.hub_id, with_code=with_code)
        return read(source, settings)
    return checkpoint if source.folder else hub.obtain(source.name, with_code=with_code)


def warn_of_missing_folders(settings: Settings) -> None:
    for root in settings.models_dir:
        if not root.is_dir():
            log.warning("--models-dir %s is not a folder. If it is on another disk, is that mounted?", root)


def _closest(typed: str, here: dict[str, Source], settings: Settings) -> Source | None:
    def checkpoint(name: str) -> Checkpoint | None:
        with contextlib.suppress(MlxserveError, OSError):
            return read(here[name], settings)
        return None

    def quantization(name: str) -> str:
        return quantization_of(found) if (found := checkpoint(name)) else ""

    groups = list(matches(typed, here, quantization))
    whole = ([name for name in group if checkpoint(name)] for group in groups)
    possible = next(filter(None, [*whole, *groups]), None)
    return here[choose(typed, possible, settings.model)] if possible else None


def _base_of(adapter: Path, settings: Settings) -> Checkpoint:
    """mlx_lm.lora records --model as it was typed. A relative path is taken to start beside the adapter."""
    base = read_json(adapter / ADAPTER_CONFIG).get("model")
    if not isinstance(base, str) or not base:
        raise UnsupportedModel(f"{adapter} is not an adapter that mlx_lm.lora saved: it names no model.")
    beside = adapter.resolve().parent / Path(base).expanduser()
    if folder := beside if beside.is_dir() else sources(settings).get(base, Source(base)).folder:
        return Checkpoint.read(base, folder)
    if base.count("/") != 1 or base.startswith(("/", ".", "~")):
        raise UnsupportedModel(
            f"The adapter in {adapter} was trained on {base}, which is not here. Put that model's path in "
            f"its {ADAPTER_CONFIG}, or give the model as --model and the adapter as --adapter-path."
        )
    if not (snapshot := hub_cache.whole_snapshot(base)):
        raise NotDownloaded(base, f"The base model of {adapter.name}")
    return Checkpoint.read(base, snapshot)


def _refuse_gguf(source: Source) -> None:
    folder = source.folder or hub_cache.repository_folder(source.name) / "snapshots"
    if any(folder.glob("*.gguf" if source.folder else "**/*.gguf")):
        raise hub.only_gguf(source.name)


def _in_models_folders(settings: Settings) -> Iterator[Source]:
    patterns = [depth + sign for depth in _DEPTHS for sign in _SIGNS_OF_A_MODEL]
    for pattern, root in itertools.product(patterns, settings.models_dir):
        for file in root.glob(pattern):
            folder = file.parent
            # A model's own parts, such as its pooling, have configs too.
            if file.name != "config.json" or folder == root or not any(folder.parent.glob(shards.WEIGHTS)):
                yield Source(root.name if folder == root else folder.relative_to(root).as_posix(), folder)
