"""mlx-lm's multimodal wrappers, with the layouts that configs and tensors are published in."""

import importlib
import json

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

from mlxserve.config.settings import Settings
from mlxserve.errors import MlxserveError
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.runner.model import Model
from support.architectures import ARCHITECTURES, BASE
from support.random_experts import FAMILIES

TIED = "tie_word_embeddings"
SCALED = {"rope_type": "linear", "factor": 8.0}
GEMMA = BASE | {"sliding_window": 4, "sliding_window_pattern": 2}
TEXT_MODELS = {
    "qwen3_vl": ("qwen3", BASE),
    "qwen3_vl_moe": ("qwen3_moe", FAMILIES["qwen3_moe"]),
    "qwen2_5_vl": ("qwen2", BASE),
    "mistral3": ("llama", BASE),
    "llava": ("llama", BASE),
    "pixtral": ("llama", BASE),
    "gemma3": ("gemma3_text", GEMMA | {"rope_scaling": SCALED, "rope_local_base_freq": 500.0}),
    "gemma4": ("gemma4_text", ARCHITECTURES["gemma4_text"][0]),
    "lfm2-vl": ("lfm2", ARCHITECTURES["lfm2"][0]),
}
TOKENS = mx.arange(12)[None] * 7


def as_converted(name):
    return f"language_model.{name}"


def as_transformers_saves(name):
    return name.replace("model.", "model.language_model.", 1)


def wrapped(folder, family, *, tied=False, top=(), text=(), omitted=(), rename=as_converted):
    """The text model's own logits, and the checkpoint that wraps it."""
    text_type, config = TEXT_MODELS[family]
    config = config | {"model_type": text_type, TIED: tied}
    architecture = importlib.import_module(f"mlx_lm.models.{text_type}")
    plain = architecture.Model(architecture.ModelArgs.from_dict(config))
    weights = {rename(name): weight for name, weight in tree_flatten(plain.parameters())}
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    stated = {key: value for key, value in config.items() if key not in (TIED, *omitted)} | dict(text)
    (folder / "config.json").write_text(
        json.dumps({"model_type": family, "text_config": stated, **dict(top)})
    )
    return plain(TOKENS), Checkpoint.read(family, folder)


def assert_gives(expected, checkpoint):
    model = Model(checkpoint, Settings())
    assert mx.allclose(model.forward(TOKENS, model.new_state().caches), expected, atol=1e-5)


@pytest.mark.parametrize("rename", [as_converted, as_transformers_saves])
@pytest.mark.parametrize("family", TEXT_MODELS)
def test_only_the_top_says_whether_the_embeddings_are_tied(tmp_path, family, rename):
    tied = family == "gemma4"  # as in all its checkpoints
    assert_gives(*wrapped(tmp_path, family, tied=tied, top={TIED: tied}, rename=rename))


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl", "mistral3"])
@pytest.mark.parametrize(
    ("tied", "top", "text"),
    [
        (True, {TIED: True}, {}),
        (True, {}, {}),
        (False, {}, {}),
        (False, {TIED: True}, {}),
        (False, {TIED: False}, {TIED: True}),
    ],
)
def test_where_the_config_is_silent_or_disagrees_the_tensors_decide(tmp_path, family, tied, top, text):
    assert_gives(*wrapped(tmp_path, family, tied=tied, top=top, text=text))


def test_a_missing_output_layer_is_not_taken_for_a_tied_one(tmp_path):
    _, checkpoint = wrapped(tmp_path, "qwen3_vl", tied=True, top={TIED: False})
    with pytest.raises(MlxserveError, match=r"Cannot load .* Missing"):
        Model(checkpoint, Settings())


@pytest.mark.parametrize(
    ("family", "omitted", "text"),
    [
        ("llava", ["rms_norm_eps"], {}),
        ("qwen2_5_vl", ["rope_theta"], {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}),
        ("qwen3_vl_moe", ["rope_theta", "num_experts"], {"rope_parameters": {"rope_theta": 1e4}}),
        (
            "gemma3",
            ["rope_theta", "rope_scaling", "rope_local_base_freq"],
            {
                "rope_parameters": {
                    "full_attention": SCALED | {"rope_theta": 1e4},
                    "sliding_attention": {"rope_theta": 500.0},
                }
            },
        ),
    ],
)
def test_keys_that_transformers_omits_or_has_renamed(tmp_path, family, omitted, text):
    assert_gives(*wrapped(tmp_path, family, omitted=omitted, text=text))
