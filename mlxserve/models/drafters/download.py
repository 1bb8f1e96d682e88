"""Fetching the MTP head that a model lacks. The model serves without one, so nothing here fails."""

import logging

from mlxserve.config.settings import Settings
from mlxserve.errors import MlxserveError
from mlxserve.models import hub
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.drafters import mtp

log = logging.getLogger(__name__)


def fetch_head(target: Checkpoint, settings: Settings) -> None:
    if not mtp.may_have_head(target) or mtp.find_head(target, settings):
        return
    try:
        if not _fetch_sidecar(target) and mtp.declares_head(target):
            _fetch_companion(target)
    except MlxserveError as error:
        log.warning("Could not fetch an MTP head for %s: %s", target.name, error)


def _fetch_sidecar(target: Checkpoint) -> bool:
    if not (revision := hub.revision_of(target)):
        return False
    for name in mtp.sidecar_names(target):
        if not (target.folder / name).exists() and hub.has_file(target.name, name, revision):
            log.info("Downloading the MTP head of %s (%s)", target.name, name)
            hub.fetch_file(target.name, name, revision)
            return True
    return False


def _fetch_companion(target: Checkpoint) -> None:
    if name := published_companion(target):
        log.info("%s lacks its MTP head, which its publisher keeps in %s.", target.name, name)
        hub.obtain(name)
    elif names := mtp.companion_names(target.name):
        log.info(
            "%s lacks its MTP head, and its publisher has none, such as %s. "
            "--draft-model takes another publisher's.",
            target.name,
            names[0],
        )


def published_companion(target: Checkpoint) -> str | None:
    """The repository in which the model's publisher keeps a head that fits it."""
    for name in mtp.companion_names(target.name):
        if not hub.has_file(name, "config.json"):
            continue
        try:
            mtp.check_companion(name, hub.fetch_config(name), target)
        except MlxserveError as error:
            log.info("Passing over an MTP head: %s", error)
            continue
        return name
    return None
