"""Which MLX conversions on the hub a name such as `qwen3:4b` could mean."""

import re

import huggingface_hub

from mlxserve.errors import MlxserveError
from mlxserve.models.hub_cache import matching
from mlxserve.models.hub_errors import ask_hub
from mlxserve.models.matching import matches, parts_of, without_tag
from mlxserve.models.shards import WEIGHTS
from mlxserve.system.host import format_bytes

_MOST_SEARCHED = 1000
_MOST_SUGGESTED = 5


def not_an_id(typed: str) -> MlxserveError:
    """Nothing is downloaded on a guess, so even a single conversion is only suggested."""
    message = f"{typed} is not a Hugging Face id (publisher/name)"
    try:
        sizes = ask_hub(typed, lambda: {name: _size(name) for name in _conversions(typed)})
    except MlxserveError as error:
        return MlxserveError(f"{message}, and the hub's search failed. {error}")
    if not sizes:
        return MlxserveError(f"{message}, and the hub's search found no MLX conversion of it.")
    lines = [f"  mlxserve pull {name}  # {format_bytes(size)}" for name, size in sizes.items()]
    return MlxserveError("\n".join([f"{message}. These MLX conversions are downloaded most:", *lines]))


def _conversions(typed: str) -> list[str]:
    # The hub matches text, and `llama3.2` is `Llama-3.2` there. So only the first word is sought.
    word = re.search(r"[a-z]+", parts_of(typed).family)
    if not word:
        return []
    found = huggingface_hub.list_models(search=word[0], filter="mlx", sort="downloads", limit=_MOST_SEARCHED)
    names = [model.id for model in found]
    fitting = {name for group in matches(without_tag(typed), names) for name in group}
    return [name for name in names if name in fitting][:_MOST_SUGGESTED]


def _size(model: str) -> int:
    files = huggingface_hub.model_info(model, files_metadata=True).siblings or ()
    return sum(matching({file.rfilename: file.size or 0 for file in files}, [WEIGHTS]).values())
