"""Whether a drafter was made for a target."""

from collections.abc import Callable, Iterator
from typing import Any

from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.config_check import validated
from mlxserve.models.drafters.configs import CONFIGS
from mlxserve.models.drafters.spec import DrafterSpec, Kind

Comparison = tuple[str, object, object]
"""What is compared, the drafter's value and the target's. None is a value that is not stated."""


def check_match(name: str, kind: Kind, config: Json, target: Checkpoint) -> None:
    """Refuse a drafter's config that is malformed, or that is for another model."""
    compare = {"mtp": _mtp, "dflash": _dflash, "assistant": _assistant}[kind]
    validated(CONFIGS[kind], config, f"the config.json of {name}")
    differences = [
        f"{what} {own} against the model's {wanted}"
        for what, own, wanted in compare(config, target)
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
    own, wanted = config["text_config"], target.text_config
    yield "family", "qwen3_5_moe" if own.get("num_experts") else "qwen3_5", target.family
    yield "hidden size", own["hidden_size"], wanted.get("hidden_size")
    yield "vocabulary", own["vocab_size"], wanted.get("vocab_size")
    if own.get("num_hidden_layers") != 1:  # a count of 1 describes the head, not its target
        yield "layers", own.get("num_hidden_layers"), wanted.get("num_hidden_layers")


def _dflash(config: Json, target: Checkpoint) -> Iterator[Comparison]:
    options, wanted = config["dflash_config"], target.text_config
    taps = options["target_layer_ids"]
    layers = wanted.get("num_hidden_layers")
    yield "hidden size", config["hidden_size"], wanted.get("hidden_size")
    yield "vocabulary", config["vocab_size"], wanted.get("vocab_size")
    yield "layers", (config | options).get("num_target_layers"), layers
    if isinstance(layers, int) and max(taps) >= layers:
        yield "tapped layers", taps, f"0 to {layers - 1}"


def _assistant(config: Json, target: Checkpoint) -> Iterator[Comparison]:
    own, wanted = config["text_config"], target.text_config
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
    read, present = (sorted(set(each.get("layer_types") or ())) for each in (own, wanted))
    if present and not set(read) <= set(present):
        yield "layer types", read, present


def _global_kv_heads(text: Json) -> object:
    return text.get("num_global_key_value_heads" if text.get("attention_k_eq_v") else "num_key_value_heads")
