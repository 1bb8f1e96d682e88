"""Mixtures of experts with random weights, in each of the ways that experts are stored."""

import importlib
import json

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxserve.models.checkpoint import Checkpoint

BASE = {
    "vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32,
    "num_attention_heads": 2, "num_key_value_heads": 1, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
    "max_position_embeddings": 512, "tie_word_embeddings": False, "attention_bias": False,
    "num_experts": 8, "num_local_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64,
    "decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True,
}  # fmt: skip
QWEN3_5 = BASE | {
    "full_attention_interval": 2, "shared_expert_intermediate_size": 64, "linear_conv_kernel_dim": 4,
    "linear_num_value_heads": 2, "linear_num_key_heads": 2,
    "linear_key_head_dim": 32, "linear_value_head_dim": 32,
}  # fmt: skip
FAMILIES = {
    "qwen3_moe": BASE,
    "qwen3_5_moe": {"text_config": QWEN3_5},
    "gpt_oss": BASE | {"sliding_window": 8},
    "mixtral": BASE,
    "granitemoe": BASE | {
        "logits_scaling": 1.0, "attention_multiplier": 0.2,
        "embedding_multiplier": 1.0, "residual_multiplier": 1.0,
    },
    "nemotron_h": BASE | {
        "num_hidden_layers": 4, "hybrid_override_pattern": "E*EM", "mamba_num_heads": 2, "mamba_head_dim": 32,
        "mamba_proj_bias": False, "ssm_state_size": 32, "conv_kernel": 4, "n_groups": 1, "mlp_bias": False,
        "layer_norm_epsilon": 1e-5, "use_bias": False, "use_conv_bias": True, "n_routed_experts": 8,
        "n_shared_experts": 1, "moe_shared_expert_intermediate_size": 64, "n_group": 1, "topk_group": 1,
        "routed_scaling_factor": 1.0,
    },
}  # fmt: skip
STORAGE = {
    "unquantised": lambda path: None,
    "mixed bits": lambda path: {"group_size": 32, "bits": 8 if "down" in path else 5 if ".0." in path else 4},
    "mxfp4": lambda path: {"group_size": 32, "bits": 4, "mode": "mxfp4"},
}


def random_model(folder, family, storage="unquantised", dtype=mx.float32, **overrides):
    """Saved in two shards, with each layer's tensors spread over both."""
    config = {"model_type": family, **FAMILIES[family], **overrides}
    module = importlib.import_module(f"mlx_lm.models.{family}")
    mx.random.seed(1)
    model = module.Model(module.ModelArgs.from_dict(config))
    schemes = {}
    for path, layer in model.named_modules():
        if "SwitchLinear" in type(layer).__name__:
            schemes[path] = STORAGE[storage](path)
            if "bias" in layer:
                layer.bias = mx.random.normal(layer.bias.shape)
    model.set_dtype(dtype)
    if storage != "unquantised":
        nn.quantize(model, class_predicate=lambda path, _: schemes.get(path, False))
        config["quantization"] = {"group_size": 32, "bits": 4, **schemes}
    weights = tree_flatten(model.parameters())
    for shard in (0, 1):
        mx.save_safetensors(str(folder / f"model-{shard + 1}-of-2.safetensors"), dict(weights[shard::2]))
    (folder / "config.json").write_text(json.dumps(config))
    return Checkpoint.read("random", folder)
