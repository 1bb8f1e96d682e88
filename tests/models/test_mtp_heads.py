"""A model's own MTP head is found with no flag, and what cannot be used stops nothing."""

import pytest

from mlxserve.errors import MlxserveError
from mlxserve.models.drafters.mtp import companion_names
from support.drafter_configs import DFLASH, HEAD, QWEN, SIZES, chosen, save_tensors, with_text, write

NAME, COMPANION = "team/Qwen3.5-4B-4bit", "team/Qwen3.5-4B-MTP-4bit"


@pytest.mark.parametrize(
    "file",
    ["mtp.safetensors", "mtp/weights.safetensors", "model-mtp.safetensors", "optiq/mtp.safetensors"],
)
@pytest.mark.parametrize("tensor", ["mtp.fc.weight", "pre_fc_norm_embedding.weight"])
def test_a_sidecar(tmp_path, file, tensor):
    sidecar = save_tensors(write(tmp_path, QWEN) / file, tensor)
    head = chosen(tmp_path)
    assert (head.kind, head.files, head.is_required) == ("mtp", (sidecar,), False)
    assert head.description == "the MTP head in target"


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text"])
def test_a_head_spread_over_shards(tmp_path, model_type):
    write(tmp_path, SIZES | {"model_type": model_type})
    first = save_tensors(tmp_path / "model-a.safetensors", "lm_head.weight", "language_model.mtp.fc.weight")
    second = save_tensors(tmp_path / "model-b.safetensors", "language_model.mtp.norm.weight")
    assert chosen(tmp_path).files == (first, second)


def test_another_architectures_head_is_left_alone(tmp_path):
    save_tensors(write(tmp_path, QWEN | {"model_type": "qwen3_next"}) / "model.safetensors", "mtp.fc.weight")
    assert chosen(tmp_path) is None


def test_the_config_may_name_a_sidecar_that_is_a_link(tmp_path):
    folder = write(tmp_path / "model", QWEN | {"mlx_lm_extra_tensors": {"mtp_file": "head.safetensors"}})
    save_tensors(folder / "mtp.safetensors", "mtp.fc.weight")
    (folder / "head.safetensors").symlink_to(save_tensors(tmp_path / "blob", "mtp.fc.weight"))
    assert chosen(folder).files == (folder / "head.safetensors",)


@pytest.mark.parametrize("named", ["../head.safetensors", "{}/head.safetensors", "", 7])
def test_the_config_cannot_point_outside_the_folder(tmp_path, caplog, named):
    save_tensors(tmp_path / "head.safetensors", "mtp.fc.weight")
    named = named.format(tmp_path) if isinstance(named, str) else named
    assert chosen(write(tmp_path / "model", QWEN | {"mlx_lm_extra_tensors": {"mtp_file": named}})) is None
    assert "Ignoring the mtp_file" in caplog.text


def test_a_damaged_sidecar_is_passed_over(tmp_path, caplog):
    (write(tmp_path, QWEN) / "mtp.safetensors").write_bytes(b"half a file")
    assert chosen(tmp_path) is None and "mtp.safetensors in the search" in caplog.text
    shard = save_tensors(tmp_path / "model.safetensors", "mtp.fc.weight")
    assert chosen(tmp_path).files == (shard,)


@pytest.mark.parametrize(
    ("conversion", "precisions"),
    [
        *[(end, "4bit 8bit bf16") for end in ("", "-4bit", "-8bit", "-MLX-4bit", "-4bit-DWQ", "-oQ4e")],
        ("-bf16", "4bit bf16 8bit"),
        ("-mxfp4", "4bit mxfp4 8bit bf16"),
        ("-6bit-mlx", "4bit 6bit 8bit bf16"),
    ],
)
def test_the_names_of_companions(conversion, precisions):
    stem = "team/Qwen3.6-35B-A3B"
    assert companion_names(stem + conversion) == [f"{stem}-MTP-{end}" for end in precisions.split()]


def test_a_companion_in_a_models_folder(tmp_path):
    companion = write(tmp_path / COMPANION, HEAD)
    head = chosen(write(tmp_path / NAME, QWEN), NAME, models_dir=[tmp_path])
    assert (head.checkpoint.name, head.files) == (COMPANION, (companion / "model.safetensors",))
    assert not head.is_required


@pytest.mark.parametrize(
    ("config", "weights", "cause"),
    [
        (with_text(HEAD, hidden_size=64), None, "hidden size 64"),
        (QWEN, None, "not an MTP head alone"),
        (HEAD | {"text_config": 3}, None, "text_config"),
        (HEAD, b"half a file", "not a whole safetensors file"),
    ],
)
def test_a_companion_that_cannot_be_used_is_passed_over(tmp_path, caplog, config, weights, cause):
    companion = write(tmp_path / COMPANION, config)
    if weights:
        (companion / "model.safetensors").write_bytes(weights)
    assert chosen(write(tmp_path / NAME, QWEN), NAME, models_dir=[tmp_path]) is None
    assert cause in caplog.text


def test_the_flags_decide(tmp_path):
    target, dflash = write(tmp_path / "target", QWEN), str(write(tmp_path / "dflash", DFLASH))
    with pytest.raises(MlxserveError, match=f"--speculate model needs a drafter.*mlxserve pull {NAME}$"):
        chosen(target, NAME, speculate="model")
    assert chosen(target, speculate="model", per_model={"team/other": {"draft_model": dflash}}) is None
    save_tensors(target / "mtp.safetensors", "mtp.fc.weight")
    assert chosen(target, speculate="model").is_required
    assert chosen(target, draft_model=dflash).kind == "dflash"
    for mode in ("off", "lookup"):
        assert chosen(target, speculate=mode) is chosen(target, speculate=mode, draft_model=dflash) is None
