"""Checkpoints that are a config and a few bytes of tensors, shaped like the published ones."""

import json

from mlxserve.config.settings import Settings
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.drafters.choice import choose_drafter
from mlxserve.models.tensorfile import RawTensor, write_tensors

SIZES = {"hidden_size": 2560, "vocab_size": 248320, "num_hidden_layers": 32}
QWEN = {"model_type": "qwen3_5", "text_config": {**SIZES, "mtp_num_hidden_layers": 1}}
HEAD = {**QWEN, "model_type": "qwen3_5_mtp"}
DFLASH = {
    **SIZES,
    "model_type": "qwen3",
    "architectures": ["DFlashDraftModel"],
    "auto_map": {"AutoModel": "dflash.DFlashDraftModel"},
    "dflash_config": {"target_layer_ids": [1, 15, 29], "mask_token_id": 248070},
    "num_hidden_layers": 5,
    "num_target_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "intermediate_size": 9728,
}
_GEMMA_KEYS = {
    "vocab_size": 262144,
    "num_attention_heads": 32,
    "head_dim": 256,
    "num_key_value_heads": 16,
    "global_head_dim": 512,
    "num_global_key_value_heads": 4,
    "attention_k_eq_v": True,
    "layer_types": ["sliding_attention", "full_attention"],
}
GEMMA = {"model_type": "gemma4", "text_config": {**_GEMMA_KEYS, "hidden_size": 5376, "num_hidden_layers": 60}}
ASSISTANT = {
    "model_type": "gemma4_assistant",
    "backbone_hidden_size": 5376,
    "text_config": {**_GEMMA_KEYS, "hidden_size": 1024, "num_hidden_layers": 4},
}


def with_text(config, **changes):
    return config | {"text_config": config["text_config"] | changes}


def save_tensors(path, *names):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        write_tensors(file, {name: RawTensor("U8", (4,), bytes(4)) for name in names}, {})
    return path


def write(folder, config):
    save_tensors(folder / "model.safetensors", "norm.weight")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def chosen(folder, name="target", **settings):
    return choose_drafter(Checkpoint.read(name, folder), Settings(**settings))
