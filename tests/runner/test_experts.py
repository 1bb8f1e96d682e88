"""Streamed experts give the resident model's numbers, for every way that experts are stored."""

import ast
import importlib
import json
import os
import re
import shutil
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import pytest
from mlx.utils import tree_flatten

from mlxserve.config.settings import Settings
from mlxserve.errors import MlxserveError
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.runner.model import Model
from mlxserve.runner.sizing import check_fit
from support.harness import ANSWER, QUESTION, assert_matches_mlx_lm, filler, user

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


def loaded(checkpoint, **settings):
    network = Model(checkpoint, Settings(**settings))
    list(network.load())
    return network


def logits(network):
    """Of a prefill, and of steps whose results are not waited for."""
    state, tokens = network.new_state(), mx.arange(60)[None] * 7 % 128
    network.prefill(tokens[:, :25], state)
    chunks = [tokens[:, 25:50], *(tokens[:, i : i + 1] for i in range(50, 60))]
    return mx.concatenate([network.forward(chunk, state.caches) for chunk in chunks], axis=1)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("storage", STORAGE)
def test_streaming_gives_the_resident_result(tmp_path, family, storage):
    checkpoint = random_model(tmp_path, family, storage)
    expected = logits(loaded(checkpoint))
    for size in (0, "100KB", "1GB"):
        assert mx.allclose(
            logits(loaded(checkpoint, stream_experts=True, expert_cache_size=size)), expected, atol=1e-4
        )


@pytest.mark.parametrize(
    ("stored", "dtype"),
    [(mx.bfloat16, "float32"), (mx.float16, "float32"), (mx.float32, "bfloat16"), (mx.bfloat16, "bfloat16")],
)
def test_experts_are_cast_as_mlx_casts_them(tmp_path, stored, dtype):
    checkpoint = random_model(tmp_path, "gpt_oss", "mixed bits", stored)
    resident, streamed = loaded(checkpoint, dtype=dtype), loaded(checkpoint, dtype=dtype, stream_experts=True)
    x, chosen = mx.ones((1, 1, 64), getattr(mx, dtype)), mx.array([[[5, 2]]])
    assert mx.array_equal(
        *(network.module.layers[0].mlp.experts(x, chosen) for network in (resident, streamed))
    )


def test_experts_are_never_all_in_memory_and_each_is_read_once_a_chunk(tmp_path, monkeypatch):
    monkeypatch.setattr("mlxserve.runner.experts.streamer._GROUP_BYTES", 2**20)
    checkpoint = random_model(tmp_path, "qwen3_moe", num_experts=64, moe_intermediate_size=512)
    size = sum(file.stat().st_size for file in checkpoint.weight_files)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    network = loaded(checkpoint, stream_experts=True)
    mx.eval(network.module(mx.arange(128)[None]))
    assert mx.get_peak_memory() - before < 0.2 * size
    assert 0.5 * size < network.experts.take_counts()["bytes_read"] < size


def test_the_budget_and_the_cache_work_unchanged(serve, toy, caplog):
    caplog.set_level("INFO", "mlxserve")
    server = serve(toy("hybrid_moe"), stream_experts=True, expert_cache_size="1MB", prefill_size=64)
    assert_matches_mlx_lm(server, toy("hybrid_moe"), [user(filler(200))])
    first = server.chat(thinking_budget=64)
    assert (first.reasoning_tokens, first.content) == (64, ANSWER)
    assert first["timings"]["expert_hit_rate"] > 0.5 and first["timings"]["expert_bytes_per_token"] > 0
    assert server.score([*QUESTION, first.message, *QUESTION]).cached == first.total_tokens - 1
    assert "read per token" in caplog.text


@pytest.mark.parametrize("cache", [0, "1MB"])
def test_a_short_read_fails_only_its_request(serve, toy, tmp_path, cache):
    folder = shutil.copytree(toy("moe"), tmp_path / "model")
    weights = folder / "model.safetensors"
    whole = weights.read_bytes()
    server = serve(folder, stream_experts=True, expert_cache_size=cache)
    os.truncate(weights, len(whole) // 2)
    response = server.post([user("Hi")])
    assert response.status_code == 500 and "incomplete download" in response.text
    weights.write_bytes(whole)
    assert_matches_mlx_lm(server, toy("moe"), [user("Hi")])


def test_refusals(toy, tmp_path):
    with pytest.raises(MlxserveError, match="dense is a dense model"):
        loaded(Checkpoint.read("dense", toy()), stream_experts=True)

    checkpoint = random_model(tmp_path, "qwen3_moe", moe_intermediate_size=512)
    resident, streamed = (Settings(memory_limit="5MB", stream_experts=streams) for streams in (False, True))
    with pytest.raises(MlxserveError, match=r"needs 6\.\d MB.*With --stream-experts"):
        check_fit(Model(checkpoint, resident), resident)
    check_fit(Model(checkpoint, streamed), streamed)

    for file in checkpoint.weight_files:
        unstacked = {}
        for name, weight in mx.load(str(file)).items():
            mx.eval(weight)
            parts = {name.replace("switch_mlp", f"experts.{e}"): weight[e] for e in range(8)}
            unstacked |= parts if "switch_mlp" in name else {name: weight}
        mx.save_safetensors(str(file), unstacked)
    with pytest.raises(MlxserveError, match=f"mlx_lm.convert --hf-path {tmp_path} --mlx-path random-mlx"):
        loaded(checkpoint, stream_experts=True)


def test_no_architecture_in_mlx_lm_goes_round_its_switch_modules():
    """If this fails after an upgrade, that architecture would compute on the wrong experts when streamed."""
    offenders = set()
    for file in (Path(mlx_lm.__file__).parent / "models").glob("*.py"):
        nodes = [] if file.name == "switch_layers.py" else list(ast.walk(ast.parse(file.read_text())))
        switches = {
            getattr(node.targets[0], "attr", None)
            for node in nodes
            if isinstance(node, ast.Assign) and re.match(r"Switch(GLU|MLP)\(", ast.unparse(node.value))
        }
        for node in nodes:
            if isinstance(node, ast.Attribute) and node.attr in ("gather_mm", "gather_qmm"):
                offenders.add(file.name)
            if isinstance(node, ast.ClassDef) and any("Switch" in ast.unparse(base) for base in node.bases):
                offenders.add(file.name)
            if isinstance(node, ast.FunctionDef) and switches and not re.search("shard|sanitize", node.name):
                source, names = ast.unparse(node), "|".join(filter(None, switches))
                reaches_inside = re.search(rf"\.({names})\.(gate_proj|up_proj|down_proj|fc1|fc2)", source)
                is_compiled = any("compile" in ast.unparse(decorator) for decorator in node.decorator_list)
                if reaches_inside or (is_compiled and re.search(rf"\.({names})\(", source)):
                    offenders.add(file.name)
    assert not offenders
