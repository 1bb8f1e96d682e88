"""From a drafter's description to the drafter. No weights are read."""

import logging

from mlxserve.cache.folder import drafter_prefix
from mlxserve.engine.generate.request import LanguageModel
from mlxserve.errors import MlxserveError, first_line
from mlxserve.models.drafters import DrafterSpec
from mlxserve.runner.drafters.assistant import AssistantDrafter
from mlxserve.runner.drafters.base import Drafter
from mlxserve.runner.drafters.dflash import DFlashDrafter
from mlxserve.runner.drafters.drafting import Drafting
from mlxserve.runner.drafters.mtp import MtpDrafter
from mlxserve.runner.drafters.small_model import SmallModelDrafter
from mlxserve.runner.drafters.target import Target
from mlxserve.runner.model import Model
from mlxserve.runner.sizing import check_fit

log = logging.getLogger(__name__)


def open_drafting(spec: LanguageModel, target: Model) -> Drafting | None:
    """A drafter that cannot be used is an error only if the user asked for it. Otherwise it is left out."""
    if not spec.drafter:
        return None
    if target.example_state.is_opaque:
        log.warning("Going without a drafter. The cache of %s cannot take a wrong draft back.", spec.name)
        return None
    try:
        drafting = open_drafter(spec.drafter, spec, target)
        check_fit(target, spec.settings, drafting)
    except MlxserveError as error:
        if spec.drafter.is_required:
            raise
        log.warning("Going without a drafter. %s", error)
        return None
    return drafting


def open_drafter(drafter: DrafterSpec, spec: LanguageModel, target: Model) -> Drafting:
    """Unlike `open_drafting`, this does not check that the drafter fits in memory."""
    try:
        opened = _drafter(drafter, spec, target)
        prefix = drafter_prefix(drafter.checkpoint.config, drafter.files, opened.weights.dtype)
        return Drafting(opened, target, prefix, drafter.description)
    except Exception as error:
        if isinstance(error, MlxserveError) and drafter.kind == "model":
            raise
        cause = f"its config lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise MlxserveError(f"Cannot use {drafter.description}: {cause}") from error


def _drafter(drafter: DrafterSpec, spec: LanguageModel, target: Model) -> Drafter:
    match drafter.kind:
        case "mtp":
            return MtpDrafter(drafter, Target(target))
        case "dflash":
            return DFlashDrafter(drafter, Target(target))
        case "assistant":
            return AssistantDrafter(drafter, Target(target))
        case "model":
            settings = spec.settings.model_copy(update={"stream_experts": False, "kv_bits": None})
            return SmallModelDrafter(Model(drafter.checkpoint, settings), len(spec.vocabulary))
