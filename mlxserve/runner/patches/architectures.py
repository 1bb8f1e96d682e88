"""The mlx-lm classes for a checkpoint. Version 0.32.2 lacks SmolVLM, whose language model is a Llama."""

import re
from dataclasses import dataclass
from typing import Any

from mlx_lm.models import llama
from mlx_lm.utils import _get_classes

from mlxserve.cache.adapters import Arrays
from mlxserve.core.request import Json

# The names of the language model's tensors, both as published and as mlx-vlm converts them.
_TEXT_TENSOR = re.compile(r"(?:model\.text_model\.|language_model\.|(?=lm_head\.))(.+)")


@dataclass
class _SmolVlmArgs(llama.ModelArgs):  # type: ignore[misc]
    @classmethod
    def from_dict(cls, params: Json) -> Any:
        return llama.ModelArgs.from_dict({"tie_word_embeddings": False} | params["text_config"])


class _SmolVlmText(llama.Model):  # type: ignore[misc]
    def sanitize(self, weights: Arrays) -> Any:
        renamed = {}
        for name, weight in weights.items():
            if found := _TEXT_TENSOR.fullmatch(name):
                renamed[found[1] if found[1].startswith("lm_head.") else f"model.{found[1]}"] = weight
        return super().sanitize(renamed)


def model_classes(config: Json) -> Any:
    """The model's class and that of its arguments. Raises for an architecture that cannot run."""
    text_type = (config.get("text_config") or {}).get("model_type")
    if (config.get("model_type"), text_type) == ("idefics3", "llama"):
        return _SmolVlmText, _SmolVlmArgs
    return _get_classes(config)
