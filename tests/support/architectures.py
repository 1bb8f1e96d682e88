"""Small configurations of mlx-lm's architectures, each with what our batches can do on it."""

from dataclasses import replace

from mlxserve.engine.generate.step import Abilities
from support.scheduling import SIZE

BASE = {
    "vocab_size": SIZE, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32,
    "num_attention_heads": 2, "num_key_value_heads": 1, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
    "max_position_embeddings": 4096, "tie_word_embeddings": False, "attention_bias": False,
}  # fmt: skip
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
WINDOW = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
DELTA = {
    "num_hidden_layers": 3, "full_attention_interval": 2, "linear_conv_kernel_dim": 4,
    "linear_num_value_heads": 2, "linear_num_key_heads": 2,
    "linear_key_head_dim": 32, "linear_value_head_dim": 32,
}  # fmt: skip
ALL = Abilities()
ARCHITECTURES = {
    "qwen3": (BASE, ALL),
    "qwen3_5": ({"text_config": BASE | DELTA}, ALL),
    "gpt_oss": (BASE | EXPERTS | WINDOW, ALL),
    "gemma4_text": (
        BASE | WINDOW | {
            "num_hidden_layers": 4, "layer_types": WINDOW["layer_types"] * 2, "num_kv_shared_layers": 2,
            "global_head_dim": 32, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": SIZE,
        },
        ALL,
    ),
    "deepseek_v3": (
        BASE | {
            "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16,
            "v_head_dim": 16, "num_key_value_heads": 2,
        },
        replace(ALL, grouped=False),
    ),
    # In mlx-lm 0.32.2 a padded row loses its state.
    "nemotron_h": (
        BASE | {
            "hybrid_override_pattern": "M*", "mamba_num_heads": 2, "mamba_head_dim": 32,
            "ssm_state_size": 32, "conv_kernel": 4, "n_groups": 1, "mlp_bias": False,
            "use_bias": False, "use_conv_bias": True, "mamba_proj_bias": False, "layer_norm_epsilon": 1e-5,
        },
        replace(ALL, ragged=False, rollback="pass"),
    ),
    "lfm2": (
        BASE | {
            "norm_eps": 1e-6, "conv_bias": False, "conv_L_cache": 3, "block_dim": 64, "block_ff_dim": 64,
            "block_multiple_of": 32, "block_ffn_dim_multiplier": 1.0, "block_auto_adjust_ff_dim": False,
            "full_attn_idxs": [1],
        },
        replace(ALL, rollback="pass"),
    ),
    "llama4": (
        {
            "text_config": BASE | EXPERTS | {
                "model_type": "llama4_text", "num_hidden_layers": 4, "attention_chunk_size": 4096,
                "interleave_moe_layer_step": 9, "intermediate_size_mlp": 64, "num_experts_per_tok": 1,
                "rope_scaling": None, "use_qk_norm": False,
            }
        },
        Abilities(batches=False, ragged=False, grouped=False, rollback="none"),
    ),
}  # fmt: skip
