"""Whether a drafter was made for a target."""

from collections.abc import Callable, Iterator
from typing import Any, TypeGuard

from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.drafters.spec import DrafterSpec, Kind

Comparison = tuple[str, object, object]
"""What is compared, the drafter's value and the target's. None is a value that is not stated."""

_LAYER_KINDS = {"full_attention", "sliding_attention"}
_LAYER_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")


def check_match(name: str, kind: Kind, config: Json, target: Checkpoint) -> None:
    """Refuse a drafter's config that is malformed, or that is for another model."""
    compare = {"mtp": _mtp, "dflash": _dflash, "assistant": _assistant}[kind]
    try:
        compared = list(compare(config, target))
    except ValueError as error:
        raise MlxserveError(f"Cannot use the config.json of {name}: {error}.") from None
    differences = [
        f"{what} {own} against the model's {wanted}"
        for what, own, wanted in compared
        if own != wanted and None not in (own, wanted)
    ]
    if differences:
        raise MlxserveError(f"{name} was not made for {target.name}: {'; '.join(differences)}.")


def check_vocabulary(
    drafter: DrafterSpec, target: Checkpoint, tokenizer: Any, read_tokenizer: Callable[[Checkpoint], Any]
) -> None:
    """A small model need share only the target's vocabulary. The other kinds have no tokenizer."""
    if drafter.kind == "model" and read_tokenizer(drafter.checkpoint).get_vocab() != tokenizer.get_vocab():
        raise MlxserveError(
            f"--draft-model {drafter.checkpoint.name} has another vocabulary than {target.name}."
        )


def _mtp(config: Json, target: Checkpoint) -> Iterator[Comparison]:
    """A head's repository has a copy of its target's text_config."""
    own, wanted = _section(config, "text_config"), target.text_config
    _require_sizes(own, "hidden_size", "vocab_size")
    yield "family", "qwen3_5_moe" if own.get("num_experts") else "qwen3_5", target.family
    yield "hidden size", own["hidden_size"], wanted.get("hidden_size")
    yield "vocabulary", own["vocab_size"], wanted.get("vocab_size")
    if own.get("num_hidden_layers") != 1:  # a count of 1 describes the head, not its target
        yield "layers", own.get("num_hidden_layers"), wanted.get("num_hidden_layers")


def _dflash(config: Json, target: Checkpoint) -> Iterator[Comparison]:
    _check_dflash_config(config)
    options, wanted = config["dflash_config"], target.text_config
    taps = options["target_layer_ids"]
    layers = wanted.get("num_hidden_layers")
    yield "hidden size", config["hidden_size"], wanted.get("hidden_size")
    yield "vocabulary", config["vocab_size"], wanted.get("vocab_size")
    yield "layers", (config | options).get("num_target_layers"), layers
    if isinstance(layers, int) and max(taps) >= layers:
        yield "tapped layers", taps, f"0 to {layers - 1}"


def _check_dflash_config(config: Json) -> None:
    options = _section(config, "dflash_config")
    _require_sizes(config, *_LAYER_SIZES, "num_key_value_heads", "head_dim", "intermediate_size")
    stated = config | options
    _require_sizes(stated, *(key for key in ("block_size", "num_target_layers") if key in stated))
    taps, mask = options.get("target_layer_ids"), options.get("mask_token_id")
    if not (isinstance(taps, list) and taps and all(map(_is_count, taps))):
        raise ValueError(_must_be("dflash_config.target_layer_ids", "a list of layer numbers", taps))
    if not (_is_count(mask) and mask < config["vocab_size"]):
        raise ValueError(_must_be("dflash_config.mask_token_id", "a token of the vocabulary", mask))
    kinds, count = config.get("layer_types"), config["num_hidden_layers"]
    if kinds and not (set(_layer_types(config)) <= _LAYER_KINDS and len(kinds) == count):
        raise ValueError(_must_be("layer_types", f"{count} of {' or '.join(sorted(_LAYER_KINDS))}", kinds))
    if "sliding_attention" in (kinds or ()):
        _require_sizes(config, "sliding_window")


def _assistant(config: Json, target: Checkpoint) -> Iterator[Comparison]:
    own, wanted = _section(config, "text_config"), target.text_config
    _require_sizes(config, "backbone_hidden_size")
    _require_sizes(own, *_LAYER_SIZES)
    yield "family", "gemma4", target.family
    yield "hidden size", config["backbone_hidden_size"], wanted.get("hidden_size")
    yield "vocabulary", own["vocab_size"], wanted.get("vocab_size")
    if target.family != "gemma4":
        return
    # An assistant reads the target's keys and values, so they must have the shapes that it was trained on.
    yield "head size", own.get("head_dim"), wanted.get("head_dim")
    yield "KV heads", own.get("num_key_value_heads"), wanted.get("num_key_value_heads")
    yield "global head size", own.get("global_head_dim"), wanted.get("global_head_dim")
    yield "global KV heads", _global_kv_heads(own), _global_kv_heads(wanted)
    read, present = _layer_types(own), _layer_types(wanted)
    if present and not set(read) <= set(present):
        yield "layer types", read, present


def _global_kv_heads(text: Json) -> object:
    return text.get("num_global_key_value_heads" if text.get("attention_k_eq_v") else "num_key_value_heads")


def _layer_types(text: Json) -> list[str]:
    types = text.get("layer_types") or []
    if not isinstance(types, list):
        raise ValueError(_must_be("layer_types", "a list", types))
    return sorted(set(map(str, types)))


def _section(config: Json, key: str) -> Json:
    if not isinstance(section := config.get(key), dict):
        raise ValueError(_must_be(key, "an object", section))
    return section


def _require_sizes(config: Json, *keys: str) -> None:
    for key in keys:
        if not (_is_count(size := config.get(key)) and size):
            raise ValueError(_must_be(key, "a positive whole number", size))


def _is_count(value: object) -> TypeGuard[int]:
    return type(value) is int and value >= 0


def _must_be(key: str, expected: str, value: object) -> str:
    return f"{key} is missing" if value is None else f"{key} must be {expected}, not {value!r:.60}"
