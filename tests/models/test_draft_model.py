"""--draft-model is recognised from its config, and refused with the reason if it is of no use."""

import asyncio
import json
import re
import shutil

import pytest

from mlxserve.config.settings import Settings
from mlxserve.errors import MlxserveError
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.drafters.choice import how_to_get_one, with_mode
from mlxserve.models.fetch import fetch_default
from mlxserve.models.names import Entry
from mlxserve.models.table import ModelTable
from mlxserve.runner.loading import obstacle_to_loading, read_tokenizer
from mlxserve.runner.vision.families import open_family
from mlxserve.server.registry import Registry
from support.drafter_configs import (
    ASSISTANT,
    DFLASH,
    GEMMA,
    HEAD,
    QWEN,
    chosen,
    save_tensors,
    with_text,
    write,
)


@pytest.fixture
def pair(tmp_path):
    return lambda target, drafter: chosen(
        write(tmp_path / "target", target), draft_model=str(write(tmp_path / "drafter", drafter))
    )


@pytest.mark.parametrize(
    ("target", "drafter", "kind", "mode"),
    [
        (QWEN, HEAD, "mtp", "auto"),
        (QWEN | {"model_type": "qwen3_5_moe"}, with_text(HEAD, num_experts=256), "mtp", "auto"),
        (QWEN, DFLASH, "dflash", "auto"),
        (QWEN, DFLASH | {"architectures": ["DFlash2DraftModel"]}, "dflash", "auto"),
        (GEMMA, ASSISTANT, "assistant", "auto"),
        (
            GEMMA | {"model_type": "gemma4_unified"},
            ASSISTANT | {"model_type": "gemma4_unified_assistant"},
            "assistant",
            "auto",
        ),
        (QWEN, with_text(QWEN, hidden_size=64), "model", "model"),
    ],
)
def test_a_kind_and_its_default_mode(pair, target, drafter, kind, mode):
    spec = pair(target, drafter)
    assert (spec.kind, spec.is_required, with_mode(Settings(), spec).speculation) == (kind, True, mode)
    for given in ("auto", "model"):
        assert with_mode(Settings(speculate=given), spec).speculation == given


@pytest.mark.parametrize(
    ("drafter", "name"),
    [
        ({"speculators_model_type": "eagle3"}, "EAGLE"),
        ({"model_type": "llama", "architectures": ["LlamaForCausalLMEagle3"]}, "EAGLE"),
        ({"model_type": "llama", "draft_vocab_size": 32000}, "EAGLE-3"),
        (DFLASH | {"aux_hidden_state_layer_ids": [2]}, '"speculators"'),
        (DFLASH | {"markov_rank": 256}, "DSpark"),
        (DFLASH | {"dflash_config": {"projector_type": "domino"}}, "domino"),
        (DFLASH | {"architectures": ["DFlashLagunaForCausalLM"]}, "DFlashLagunaForCausalLM"),
        ({"model_type": "deepseek_v4_mtp"}, "deepseek_v4_mtp"),
        ({"model_type": "muse_glimmer_assistant"}, "muse_glimmer_assistant"),
        ({"medusa_num_heads": 2}, "Medusa"),
    ],
)
def test_other_kinds_are_refused_by_name(pair, drafter, name):
    with pytest.raises(MlxserveError, match=f"^drafter is .*{name}.*cannot use"):
        pair(QWEN, drafter)


@pytest.mark.parametrize(
    ("target", "drafter", "differences"),
    [
        (
            with_text(QWEN, hidden_size=64, vocab_size=512, num_hidden_layers=29),
            DFLASH,
            "hidden size 2560/64; vocabulary 248320/512; layers 32/29; tapped layers [1, 15, 29]/0 to 28",
        ),
        (
            QWEN,
            with_text(HEAD, num_experts=8, num_hidden_layers=40),
            "family qwen3_5_moe/qwen3_5; layers 40/32",
        ),
        (QWEN, ASSISTANT, "family gemma4/qwen3_5; hidden size 5376/2560; vocabulary 262144/248320"),
        (
            with_text(GEMMA, head_dim=64, global_head_dim=128, num_key_value_heads=2, attention_k_eq_v=False),
            ASSISTANT,
            "head size 256/64; KV heads 16/2; global head size 512/128; global KV heads 4/2",
        ),
        (
            with_text(GEMMA, layer_types=["full_attention"]),
            ASSISTANT,
            "layer types ['full_attention', 'sliding_attention']/['full_attention']",
        ),
    ],
)
def test_all_that_differs_is_named(pair, target, drafter, differences):
    with pytest.raises(MlxserveError) as refusal:
        pair(target, drafter)
    spelled = differences.replace("/", " against the model's ")
    assert str(refusal.value) == f"drafter was not made for target: {spelled}."


@pytest.mark.parametrize(
    ("drafter", "cause"),
    [
        ({"model_type": "qwen3_5_mtp"}, "text_config is missing"),
        (HEAD | {"text_config": "big"}, "text_config is not a JSON object"),
        (with_text(HEAD, hidden_size="2560"), "hidden_size is '2560'. Input should be a valid integer"),
        (DFLASH | {"dflash_config": [1]}, "dflash_config is [1]. Input should be a JSON object"),
        (DFLASH | {"dflash_config": {"target_layer_ids": [-1]}}, "target_layer_ids.0 is -1"),
        (DFLASH | {"dflash_config": {"target_layer_ids": [1]}}, "mask_token_id is missing"),
        (DFLASH | {"block_size": True}, "block_size is True"),
        (DFLASH | {"layer_types": ["full_attention"]}, "layer_types must have 5 entries"),
        (DFLASH | {"layer_types": ["linear_attention"] * 5}, "layer_types.0 is 'linear_attention'"),
        (DFLASH | {"layer_types": ["sliding_attention"] * 5}, "sliding_window is missing"),
        (ASSISTANT | {"backbone_hidden_size": None}, "backbone_hidden_size is None"),
    ],
)
def test_a_malformed_config_names_its_key(pair, drafter, cause):
    with pytest.raises(MlxserveError, match=re.escape(cause)):
        pair(QWEN, drafter)


def test_a_depth_beyond_dflashs_block_is_refused(tmp_path):
    target, drafter = write(tmp_path / "target", QWEN), str(write(tmp_path / "drafter", DFLASH))
    assert chosen(target, draft_model=drafter, draft_tokens=15).kind == "dflash"
    with pytest.raises(MlxserveError, match="--draft-tokens is 16, and drafter drafts at most 15"):
        chosen(target, draft_model=drafter, draft_tokens=16)


def test_a_drafter_is_no_chat_model(tmp_path):
    for name, config in {"chat": GEMMA, "assistant": ASSISTANT, "dflash": DFLASH}.items():
        (write(tmp_path / "team" / name, config) / "chat_template.jinja").write_text("{{ messages }}")
    settings = Settings(model="team/assistant", models_dir=[tmp_path])
    assert [each.name for each in ModelTable(settings).entries() if isinstance(each, Entry)] == ["team/chat"]
    with pytest.raises(MlxserveError, match=r"not a chat model. It is a Gemma 4 assistant.*--draft-model"):
        fetch_default(ModelTable(settings))


def test_the_advice_for_gemma_names_its_assistant(tmp_path):
    gemma = Checkpoint.read("team/gemma-4-26b-a4b-it-4bit", write(tmp_path, GEMMA))
    assert how_to_get_one(gemma).endswith("--draft-model mlx-community/gemma-4-26B-A4B-it-assistant-bf16")


def test_only_the_default_model_is_held_to_speculate_model(small_toy, tmp_path, caplog):
    caplog.set_level("INFO", "mlxserve")
    for name in ("headed", "stripped"):
        file = shutil.copytree(small_toy(), tmp_path / "team" / name) / "config.json"
        stated = {"model_type": "qwen3_5", "mtp_num_hidden_layers": 1}
        file.write_text(json.dumps(json.loads(file.read_text()) | stated))
    save_tensors(tmp_path / "team/headed/mtp.safetensors", "mtp.fc.weight")

    def registry(model):
        settings = Settings(model=model, models_dir=[tmp_path], speculate="model")
        tokenizer = read_tokenizer(Checkpoint.read("", small_toy()), settings)
        return Registry(ModelTable(settings, obstacle_to_loading), lambda *_: tokenizer, None, open_family)

    with pytest.raises(MlxserveError, match="--speculate model needs a drafter"):
        registry("team/stripped").open_defaults()
    started = registry("team/headed")
    default = started.open_defaults().model
    assert (default.drafter.is_required, default.settings.speculation) == (True, "model")
    other = asyncio.run(started.frontend(started.table.spec_of("team/stripped"))).model
    assert (other.drafter, other.settings.speculation) == (None, "auto")
    assert "mlxserve pull team/stripped" in caplog.text
