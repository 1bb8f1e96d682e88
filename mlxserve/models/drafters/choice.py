"""From a model and its settings to its drafter, or to advice on getting one."""

import re

from mlxserve.config.settings import Settings
from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError
from mlxserve.models import catalog, hub
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.drafters import mtp
from mlxserve.models.drafters.fit import check_match
from mlxserve.models.drafters.formats import dflash_options, drafter_format
from mlxserve.models.drafters.spec import DrafterSpec, Kind

_USABLE = "a Qwen3.5-family MTP head, a DFlash drafter, a Gemma 4 assistant or a small model"


def choose_drafter(
    target: Checkpoint, settings: Settings, *, is_default: bool = True, may_download: bool = False
) -> DrafterSpec | None:
    """`settings` are the target's own. --speculate model demands a drafter only of the default model."""
    if not settings.wants_drafter:
        return None
    if name := settings.draft_model:
        return named_drafter(_find_or_fetch(name, target, settings, may_download), target, settings)
    # --speculate model may be meant for another model that the config file gives a drafter.
    is_required = is_default and settings.speculate == "model" and not settings.per_model
    head = mtp.find_head(target, settings, is_required=is_required)
    if is_required and not head:
        raise MlxserveError(
            f"--speculate model needs a drafter, and {target.name} has none. {how_to_get_one(target)}"
        )
    return head


def with_mode(settings: Settings, drafter: DrafterSpec | None) -> Settings:
    """The settings with the --speculate that this drafter, or the lack of one, implies."""
    if not settings.speculate and drafter and drafter.kind == "model":
        return settings.model_copy(update={"speculate": "model"})
    if settings.speculate == "model" and not drafter:
        return settings.model_copy(update={"speculate": "auto"})
    return settings


def has_a_published_drafter(target: Checkpoint) -> bool:
    return mtp.declares_head(target) or target.family == "gemma4"


def how_to_get_one(target: Checkpoint) -> str:
    if mtp.declares_head(target):
        lack = "Its config declares an MTP head that its files lack."
        if companions := mtp.companion_names(target.name):
            return (
                f"{lack} If its publisher has one, such as {companions[0]}, "
                f"this fetches it: mlxserve pull {target.name}"
            )
        return f"{lack} Give the head's repository as --draft-model; mlx-community's end in -MTP-4bit."
    if target.family == "gemma4":
        size = re.search(r"gemma-4-(E?\d+B(?:-A\d+B)?)", target.name, re.I)
        assistant = f"mlx-community/gemma-4-{size[1].upper() if size else 'SIZE'}-it-assistant-bf16"
        return f"To draft with its assistant, add: --draft-model {assistant}"
    return "--draft-model takes a DFlash drafter made for it, or a small model with the same vocabulary."


def named_drafter(drafter: Checkpoint, target: Checkpoint, settings: Settings) -> DrafterSpec:
    kind = _kind_of(drafter.name, drafter.config, target, settings)
    if kind != "model":
        drafter.check_weights()
    return DrafterSpec(kind, drafter, tuple(drafter.weight_files), is_required=True)


def _find_or_fetch(name: str, target: Checkpoint, settings: Settings, may_download: bool) -> Checkpoint:
    local = catalog.locate(name, settings)
    if not may_download:
        if not local:
            raise MlxserveError(f"The draft model is not downloaded. Run: mlxserve pull {name}")
        return local
    if not local and (config := _published_config(name)):
        _kind_of(name, config, target, settings)  # so that gigabytes are not fetched only to be refused
    return catalog.fetch(name, settings)  # even a local one may still lack its code


def _kind_of(name: str, config: Json, target: Checkpoint, settings: Settings) -> Kind:
    """The kind of drafter that `config` describes. Raises if it cannot draft for `target`."""
    if not (found := drafter_format(config)):
        return "model"
    if not found.kind:
        raise MlxserveError(f"{name} is {found.purpose}. --draft-model takes {_USABLE}.")
    check_match(name, found.kind, config, target)
    if found.kind == "dflash":
        asked, most = settings.draft_tokens or 0, dflash_options(config)["block_size"] - 1
        if asked > most:
            raise MlxserveError(f"--draft-tokens is {asked}, and {name} drafts at most {most} tokens.")
    return found.kind


def _published_config(name: str) -> Json | None:
    try:
        return hub.fetch_config(name)
    except MlxserveError:  # the download itself will say why
        return None
