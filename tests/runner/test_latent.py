"""Latent attention: narrow passes leave its cache unexpanded, and every pass reserves what it uses."""

import importlib
import json

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache

from mlxserve.config.settings import Settings
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.runner.model import Model
from mlxserve.runner.sizing import sizes_of
from support.architectures import BASE
from support.memory_watch import as_a_cpu_frees

LATENT = BASE | {
    "num_attention_heads": 8, "num_key_value_heads": 8, "kv_lora_rank": 64, "q_lora_rank": 32,
    "qk_rope_head_dim": 32, "qk_nope_head_dim": 96, "v_head_dim": 128, "first_k_dense_replace": 9,
    "n_routed_experts": 2, "n_shared_experts": 1, "num_experts_per_tok": 1, "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.0, "norm_topk_prob": True, "n_group": 1, "topk_group": 1,
}  # fmt: skip
YARN = {"rope_theta": 1e4, "type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
FAMILIES = {
    "deepseek_v3": {},
    "glm4_moe_lite": {},
    "deepseek_v32": {"index_head_dim": 32, "index_n_heads": 2, "index_topk": 16},
    "mistral4": {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}},
}
CONTEXT = 1024


def opened(folder, family, bits=None):
    """mlx-lm's own module, and ours with the same weights."""
    config = {"model_type": family, **LATENT, **FAMILIES[family]}
    architecture = importlib.import_module(f"mlx_lm.models.{family}")
    plain = architecture.Model(architecture.ModelArgs.from_dict(config))
    if bits:
        nn.quantize(plain, 32, bits)
        config["quantization"] = {"group_size": 32, "bits": bits}
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(plain.parameters())))
    (folder / "config.json").write_text(json.dumps(config))
    model = Model(Checkpoint.read(family, folder), Settings())
    list(model.load())
    return plain, model


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("family", FAMILIES)
def test_narrow_passes_give_mlx_lms_numbers(tmp_path, family, bits):
    plain, model = opened(tmp_path, family, bits)
    theirs, ours = make_prompt_cache(plain), model.new_state().caches
    for tokens in mx.split(mx.arange(60)[None] * 7 % 128, [30, 31, 33], axis=1):
        assert mx.allclose(model.forward(tokens, ours), plain(tokens, theirs), atol=1e-4)


@as_a_cpu_frees
@pytest.mark.parametrize("family", ["glm4_moe_lite", "mistral4"])
def test_a_pass_takes_no_more_than_is_reserved_and_a_narrow_one_expands_nothing(tmp_path, family):
    _, model = opened(tmp_path, family)
    sizes, state = sizes_of(model), model.new_state()
    state.reserve(model.example_state, 2 * CONTEXT)
    model.prefill(mx.zeros((1, CONTEXT), mx.int32), state)
    for width in (2, 64, 128):
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(model.forward(mx.zeros((1, width), mx.int32), state.caches))
        peak, reserved = mx.get_peak_memory() - before, sizes.pass_bytes(width, state.caches[0].offset)
        assert reserved / 4 < peak <= reserved
        assert width > 2 or peak < 0.05 * CONTEXT * sizes.expansion_bytes
