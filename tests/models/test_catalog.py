"""Model folders as people have them, names as they type them, and what their configs say."""

import json
import shutil

import pytest

from mlxserve.config.settings import Settings
from mlxserve.errors import MlxserveError
from mlxserve.models import catalog
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.config_check import check_config
from mlxserve.models.context import context_length
from mlxserve.models.spec import describe
from mlxserve.models.table import ModelTable


def write(folder, template="{{ messages }}", generation=None, **config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **config}))
    (folder / "generation_config.json").write_text(json.dumps(generation or {}))
    (folder / "chat_template.jinja").write_text(template)
    (folder / "model.safetensors").touch()
    return Checkpoint.read(folder.name, folder)


def test_a_models_folder_is_one_or_two_levels_deep_or_a_model_itself(tmp_path, caplog):
    for place in ("many/team/deep", "many/flat", "alone"):
        write(tmp_path / place)
    settings = Settings(models_dir=[tmp_path / name for name in ("many", "alone", "unplugged")])
    assert sorted(catalog.sources(settings)) == ["alone", "flat", "team/deep"]
    catalog.warn_of_missing_folders(settings)
    assert len(caplog.messages) == 1 and "unplugged is not a folder" in caplog.text


def test_names_in_a_terminal(tmp_path):
    for name in ("a/Qwen", "a/twin", "b/twin", "a/plain", "plain"):
        write(tmp_path / name)
    settings = Settings(models_dir=[tmp_path])
    for typed, name in {
        "qwen": "a/Qwen",
        "A/QWEN:latest": "a/Qwen",
        "B/twin": "b/twin",
        "Plain": "plain",
    }.items():
        assert catalog.locate(typed, settings).name == name
    assert catalog.locate("b/qwen", settings) is None
    with pytest.raises(MlxserveError, match="twin could be a/twin or b/twin"):
        catalog.locate("twin", settings)


def test_a_section_for_no_model_is_a_warning(tmp_path, caplog):
    write(tmp_path / "first")
    write(tmp_path / "team" / "Second")
    sections = {name: {} for name in ("first", "team/Second", "second", "team/absent")}
    ModelTable(Settings(model="first", models_dir=[tmp_path], per_model=sections)).warn_of_unused_settings()
    [misspelled, absent] = caplog.messages
    assert misspelled.endswith("Did you mean team/Second?") and "team/absent" in absent


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


@pytest.mark.parametrize(
    ("config", "size", "expected"),
    [
        ({"max_position_embeddings": 320, "rope_scaling": YARN}, None, 1024),
        ({"text_config": {"max_position_embeddings": 320, "rope_parameters": YARN}}, None, 1024),
        ({"max_position_embeddings": 2000, "rope_scaling": YARN}, None, 2000),
        ({"max_position_embeddings": 320, "rope_scaling": YARN | {"rope_type": "llama3"}}, None, 320),
        ({"model_type": "kimi_linear", "model_max_length": 2**20}, None, 2**20),
        ({"model_type": "gemma3", "text_config": {"model_type": "gemma3_text"}}, None, 131072),
        ({"model_type": "gemma3", "text_config": {}}, None, 131072),
        ({"model_type": "unheard_of"}, None, 32768),
        ({}, None, 32768),
        ({}, 100_000, 100_000),
        ({"max_position_embeddings": 320}, 100, 100),
        ({"max_position_embeddings": 320}, 500, 320),
    ],
)
def test_the_context(tmp_path, config, size, expected):
    assert context_length(write(tmp_path, **config), Settings(context_size=size)) == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"max_position_embeddings": "4096"}, "config.json: max_position_embeddings is '4096'"),
        ({"text_config": {"eos_token_id": "</s>"}}, "config.json: eos_token_id is '</s>'"),
        ({"generation": {"temperature": "0.7"}}, "generation_config.json: temperature is '0.7'"),
        ({"generation": {"do_sample": "false"}}, "do_sample is 'false'"),
        ({"rope_scaling": YARN | {"factor": "4"}}, "rope_scaling.factor is '4'"),
        ({"rope_scaling": "yarn"}, "rope_scaling is 'yarn'"),
    ],
)
def test_a_value_of_the_wrong_type_is_named(tmp_path, values, message):
    checkpoint = write(tmp_path, **values)
    assert describe(checkpoint, Settings()).context_length == 32768  # one bad model must not spoil a listing
    with pytest.raises(MlxserveError, match=message):
        check_config(checkpoint)


@pytest.mark.parametrize(
    ("config", "quantization"),
    [
        ({"quantization": {"bits": 4, "mode": "affine"}}, "Q4"),
        ({"quantization": {"bits": 4, "mode": "mxfp4"}}, "MXFP4"),
        ({"quantization_config": {"quant_method": "fp8"}}, "FP8"),
        ({"text_config": {"dtype": "bfloat16"}}, "BF16"),
    ],
)
def test_quantisation(tmp_path, config, quantization):
    assert describe(write(tmp_path, **config), Settings()).quantization == quantization


def test_thinking_is_listed_only_where_the_template_shows_it(tmp_path):
    assert "thinking" not in describe(write(tmp_path), Settings()).capabilities
    assert "thinking" in describe(write(tmp_path, "</think>"), Settings()).capabilities


@pytest.mark.parametrize("key", ["rope_theta", "num_hidden_layers", "tie_word_embeddings", "eos_token_id"])
def test_a_value_in_quotes_stops_the_start_by_name(serve, small_toy, tmp_path, key):
    file = shutil.copytree(small_toy(), tmp_path / "model") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {key: "1"}))
    with pytest.raises(MlxserveError, match=key):
        serve(file.parent)
