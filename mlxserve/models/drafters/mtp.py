"""Finding the MTP head of a Qwen3.5, 3.6 or 3.8.

It may be in a sidecar (a file of its own in the model's folder), in the model's shards, or in a companion (a
repository of its own).
"""

import logging
import re
from pathlib import Path, PurePosixPath

from mlxserve.config.settings import Settings
from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError, first_line
from mlxserve.models import catalog
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.drafters.fit import check_match
from mlxserve.models.drafters.formats import drafter_format
from mlxserve.models.drafters.spec import DrafterSpec
from mlxserve.models.shards import is_weights_within
from mlxserve.models.tensorfile import locate_tensors

log = logging.getLogger(__name__)

_SIDECARS = ("mtp.safetensors", "mtp/weights.safetensors", "model-mtp.safetensors", "optiq/mtp.safetensors")
_PRECISION = r"\d+(?:\.\d+)?-?bit|bf16|fp16|[a-z]{2}fp\d"
_CONVERSION = re.compile(rf"(?:-(?:{_PRECISION}|mlx|dwq|awq|optiq|o?q\d\w*|mixed[\d_]*|gs?\d+))+$", re.I)


def may_have_head(target: Checkpoint) -> bool:
    """Other architectures have mtp.* tensors too, which are wired differently."""
    return target.family in ("qwen3_5", "qwen3_5_moe")


def declares_head(target: Checkpoint) -> bool:
    """Whether the config mentions a head. It still does after a conversion that drops the tensors."""
    return may_have_head(target) and bool(target.text_config.get("mtp_num_hidden_layers"))


def find_head(target: Checkpoint, settings: Settings, *, is_required: bool = False) -> DrafterSpec | None:
    """Find a head on this disk. One that cannot be used is logged and passed over."""
    if not may_have_head(target):
        return None
    if files := _own_files(target):
        return DrafterSpec("mtp", target, files, is_required)
    if companion := _companion(target, settings):
        return DrafterSpec("mtp", companion, tuple(companion.weight_files), is_required)
    return None


def sidecar_names(target: Checkpoint) -> list[str]:
    """Paths within the model's folder, with the one that its config names first."""
    extra = target.config.get("mlx_lm_extra_tensors")
    named = extra.get("mtp_file") if isinstance(extra, dict) else None
    if named is None:
        return list(_SIDECARS)
    path = PurePosixPath(str(named))
    if not is_weights_within(str(named)):
        log.warning(
            "Ignoring the mtp_file of %s: %r is not a safetensors file within its folder.", target.name, named
        )
        return list(_SIDECARS)
    return list(dict.fromkeys([str(path), *_SIDECARS]))


def companion_names(model: str) -> list[str]:
    """What a publisher would call this model's head. Any precision fits, and 4 bits is the cheapest."""
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", model):
        return []
    stem = _CONVERSION.sub("", model)
    own = re.findall(_PRECISION, model.removeprefix(stem), re.I)
    return [f"{stem}-MTP-{precision}" for precision in dict.fromkeys(["4bit", *own, "8bit", "bf16"])]


def check_companion(name: str, config: Json, target: Checkpoint) -> None:
    """A name proves nothing, since some publishers put MTP in the name of a whole model."""
    found = drafter_format(config)
    if not found or found.kind != "mtp":
        raise MlxserveError(f"{name} is not an MTP head alone.")
    check_match(name, "mtp", config, target)


def _own_files(target: Checkpoint) -> tuple[Path, ...]:
    sidecars = [target.folder / name for name in sidecar_names(target)]
    for sidecar in sidecars:
        if _holds_head(sidecar):
            return (sidecar,)
    return tuple(file for file in target.weight_files if file not in sidecars and _holds_head(file))


def _holds_head(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        names = locate_tensors(path)
        return "pre_fc_norm_embedding.weight" in names or any("mtp" in name.split(".") for name in names)
    except (OSError, ValueError) as error:
        log.warning("Passing over %s in the search for an MTP head: %s.", path, first_line(error))
        return False


def _companion(target: Checkpoint, settings: Settings) -> Checkpoint | None:
    for name in companion_names(target.name):
        try:
            if companion := catalog.locate(name, settings):
                check_companion(name, companion.config, target)
                companion.check_weights()
                return companion
        except (MlxserveError, OSError) as error:
            log.warning("Passing over an MTP head: %s", first_line(error))
    return None
