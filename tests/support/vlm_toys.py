"""Small checkpoints of architectures that only mlx-vlm has, with random weights and the toys' tokenizer."""

import importlib
import json

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map_with_path

from support import toys

_BASE = {
    "hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 64, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "rms_norm_eps": 1e-6,
    "max_position_embeddings": 8192, "rope_theta": 1e4, "tie_word_embeddings": False,
    "num_experts_per_tok": 2,
}  # fmt: skip
_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
FAMILIES = {
    "qwen4_exp": _BASE | {
        "num_experts": 16, "shared_expert_intermediate_size": 64, "full_attention_interval": 2,
        "linear_num_value_heads": 2, "linear_num_key_heads": 2, "linear_key_head_dim": 32,
        "linear_value_head_dim": 32, "linear_conv_kernel_dim": 4, "hc_lowrank": 32, "ple_layer_ids": [1],
        "heads_per_ngram": 1, "ngram_vocab_size_base": 20000, "split_ngram_parts": 2,
        "indexer_n_heads": 2, "indexer_head_dim": 32, "indexer_budget": 32,
        "indexer_kv_heads": 1, "indexer_compress_ratio": 4,
        "rope_parameters": {
            "type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4, "partial_rotary_factor": 0.25,
        },
    },
    "glm5_next": _BASE | {
        "n_routed_experts": 16, "first_k_dense_replace": 0, "kv_lora_rank": 32, "q_lora_rank": 32,
        "num_key_value_heads": 2, "v_head_dim": 32, "qk_nope_head_dim": 32, "head_dim": 0, "index_topk": 32,
        "index_head_dim": 32, "index_n_heads": 16, "index_kpool": 4, "linear_head_dim": 32,
        "linear_num_heads": 2, "layer_types": ["linear_attention", "full_attention"], "hc_sinkhorn_iters": 2,
    },
    "deepseek_v4": _BASE | {
        "num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "n_routed_experts": 16, "q_lora_rank": 32,
        "qk_rope_head_dim": 16, "num_hash_layers": 1, "sliding_window": 16, "o_groups": 2, "o_lora_rank": 32,
        "index_n_heads": 16, "index_head_dim": 32, "index_topk": 8, "hc_sinkhorn_iters": 2,
    },
    "cohere2_moe": _BASE | {"num_experts": 16, "sliding_window": 16, "sliding_window_pattern": 2},
    "k2_horizon": _BASE,
}  # fmt: skip
_MULTIMODAL = ("qwen4_exp", "glm5_next")


def build(folder, family, bits=None, **overrides):
    """As mlx-vlm converts a checkpoint, but without its tower."""
    tokens = json.loads((toys.build(folder) / "config.json").read_text())
    text = FAMILIES[family] | {key: tokens[key] for key in ("vocab_size", "eos_token_id")} | overrides
    config = text | {"model_type": family}
    if family in _MULTIMODAL:
        tower = _TOWER | {"model_type": family, "deepstack_visual_indexes": []}
        config = {"model_type": family, "text_config": text | {"model_type": f"{family}_text"}}
        config["vision_config"] = tower
    package = importlib.import_module(f"mlx_vlm.models.{family}")
    mx.random.seed(0)
    model = package.Model(package.ModelConfig.from_dict(json.loads(json.dumps(config))))
    model.update(tree_map_with_path(_trained_looking, model.parameters()))
    if bits:
        nn.quantize(model, 32, bits, class_predicate=_is_streamable)
        config["quantization"] = {"group_size": 32, "bits": bits}
    weights = {name: each for name, each in tree_flatten(model.parameters()) if "language_model" in name}
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _trained_looking(path, weight):
    """Some parameters begin as zeros, with which routers tie and whole branches do nothing."""
    if path.endswith("tid2eid"):
        return (mx.arange(weight.size).reshape(weight.shape) * 7 % 16).astype(weight.dtype)
    is_blank = mx.issubdtype(weight.dtype, mx.floating) and not weight.any()
    return 0.1 * mx.random.normal(weight.shape) if is_blank else weight


def _is_streamable(path, module):
    return ("switch_mlp" in path or "ngram_embedding" in path) and hasattr(module, "to_quantized")
