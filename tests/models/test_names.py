"""Which model a name means."""

import json

import pytest

from mlxserve.config.settings import Settings
from mlxserve.errors import RequestError
from mlxserve.models.table import ModelTable

HERE = [
    "team/SmolLM2-135M-Instruct", "mlx-community/Qwen3-8B-4bit", "mlx-community/Qwen3-4B-4bit",
    "mlx-community/Qwen3-4B-8bit", "mlx-community/Qwen3.5-9B-4bit", "mlx-community/Qwen3-Coder-30B-A3B-4bit",
    "mlx-community/Meta-Llama-3.1-8B-Instruct-4bit", "mlx-community/gemma-3-27b-it-qat-4bit",
    "mlx-community/gpt-oss-20b-MXFP4-Q8", "Qwen/Qwen3-0.6B", "mlx-community/Qwen3-0.6B-4bit-DWQ-053125",
]  # fmt: skip


@pytest.fixture(scope="module")
def resolve(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name in HERE:
        (root / name).mkdir(parents=True)
        (root / name / "config.json").write_text(json.dumps({"model_type": "llama"}))
        (root / name / "chat_template.jinja").write_text("{{ messages }}")
        (root / name / "model.safetensors").touch()

    def name_of(typed, model=HERE[0], **settings):
        try:
            entry = ModelTable(Settings(model=model, models_dir=[root], **settings)).resolve(typed, "chat")
        except RequestError as error:
            return error.code
        return entry.model.name.partition("/")[2]

    return name_of


@pytest.mark.parametrize(
    ("typed", "found"),
    [
        ("qwen3:8b", "Qwen3-8B-4bit"),
        ("hf.co/Qwen/QWEN3-8B-Instruct:latest", "Qwen3-8B-4bit"),
        ("qwen3:4b-q8_0", "Qwen3-4B-8bit"),
        ("qwen3.5", "Qwen3.5-9B-4bit"),
        ("qwen3-coder:30b", "Qwen3-Coder-30B-A3B-4bit"),
        ("llama3.1:8b", "Meta-Llama-3.1-8B-Instruct-4bit"),
        ("gemma3:27b", "gemma-3-27b-it-qat-4bit"),
        ("gpt-oss:20b", "gpt-oss-20b-MXFP4-Q8"),
        ("qwen3:4b", "ambiguous_model"),
        ("qwen3", "ambiguous_model"),
    ],
)
def test_a_name_finds_the_model_that_agrees_with_it(resolve, typed, found):
    assert resolve(typed) == found


@pytest.mark.parametrize(
    "typed",
    [
        "qwen3:9b",
        "qwen3:30b",
        "qwen3:8b-q8_0",
        "qwen",
        "llama3:8b",
        "gpt-oss:120b",
        "mine",
        "8b",
        "x" * 10**5,
    ],
    ids=lambda typed: typed[:20],
)
def test_no_other_model_answers(resolve, typed):
    assert resolve(typed) == "model_not_found"


@pytest.mark.parametrize(
    "typed", [None, "", "default", "default_model", "local-model", "gpt-4o", "o3", "claude-sonnet-4-5"]
)
def test_a_stand_in_means_the_default(resolve, typed):
    assert resolve(typed) == "SmolLM2-135M-Instruct"


def test_of_several_the_default_wins_and_an_alias_comes_first(resolve):
    assert resolve("qwen3:4b", model=HERE[3]) == "Qwen3-4B-8bit"
    per_model = {HERE[4]: {"aliases": ["qwen3:8b", "gpt-4o"]}}
    assert {resolve(typed, per_model=per_model) for typed in ("qwen3:8b", "gpt-4o")} == {"Qwen3.5-9B-4bit"}


def test_the_default_wins_over_a_closer_spelling_but_not_over_a_whole_name(resolve):
    assert resolve("qwen/qwen3-0.6b", model=HERE[-1]) == "Qwen3-0.6B"
    assert resolve("qwen3-0.6b", model=HERE[-1]) == "Qwen3-0.6B-4bit-DWQ-053125"
