"""transformers 5 describes full and sliding layers in new keys. The MLX libraries read only the old ones."""

from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError


def rope_thetas(config: Json, *, full: str, sliding: str) -> Json:
    """The rope bases, under the old keys that `full` and `sliding` name. Empty for an older config."""
    stated = config.get("rope_parameters") or {}
    thetas = {}
    for key, layer_type in ((full, "full_attention"), (sliding, "sliding_attention")):
        if rope := stated.get(layer_type):
            if (kind := rope.get("rope_type", "default")) != "default":
                raise MlxserveError(f"its positions are scaled by the {kind} rule, which is not supported")
            thetas[key] = rope["rope_theta"]
    return thetas


def full_attention_period(config: Json, key: str, *, first_is_full: bool) -> Json:
    """How often a layer has full attention, under the old `key`. Empty for an older config."""
    is_full = [layer_type == "full_attention" for layer_type in config.get("layer_types") or ()]
    if not is_full:
        return {}
    numbers = [index + (not first_is_full) for index in range(len(is_full))]
    for period in range(1, len(is_full) + 2):
        if is_full == [number % period == 0 for number in numbers]:
            return {key: period}
    raise MlxserveError("its layer_types follow no regular pattern")
