"""Each family's adapter."""

from mlxserve.models.vision import FamilyName, VisionSpec
from mlxserve.models.vocabulary import Vocabulary
from mlxserve.runner.vision.family import Family
from mlxserve.runner.vision.gemma import Gemma
from mlxserve.runner.vision.gemma3 import Gemma3
from mlxserve.runner.vision.gemma_unified import GemmaUnified
from mlxserve.runner.vision.qwen import Qwen
from mlxserve.runner.vision.smolvlm import SmolVlm

_ADAPTERS: dict[FamilyName, type[Family]] = {
    "qwen": Qwen,
    "gemma3": Gemma3,
    "gemma": Gemma,
    "gemma_unified": GemmaUnified,
    "smolvlm": SmolVlm,
}


def open_family(spec: VisionSpec, vocabulary: Vocabulary) -> Family:
    return _ADAPTERS[spec.family](spec, vocabulary)
