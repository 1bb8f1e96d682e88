"""`mlxserve inspect` says which drafter a model uses, or how to get one."""

import json
import shutil

from mlxserve.models.tensorfile import RawTensor, write_tensors


def drafter_line(cli, *words):
    [line] = [line for line in cli("inspect", *words).stdout.splitlines() if line.startswith("Drafter")]
    return line.removeprefix("Drafter").strip()


def copy_with(source, folder, **changes):
    file = shutil.copytree(source, folder) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return folder


def test_a_head_that_is_lacking_and_then_there(cli, toy, tmp_path, monkeypatch):
    name = "team/Qwen3.5-4B-4bit"
    folder = shutil.copytree(toy("hybrid", model_type="qwen3_5", mtp_num_hidden_layers=1), tmp_path / name)
    monkeypatch.setenv("MLXSERVE_MODELS_DIR", str(tmp_path))
    assert drafter_line(cli, name).endswith(f"mlxserve pull {name}")
    with (folder / "mtp.safetensors").open("wb") as file:
        write_tensors(file, {"mtp.fc.weight": RawTensor("U8", (1,), b"0")}, {})
    assert drafter_line(cli, name) == f"the MTP head in {name}"
    assert drafter_line(cli, name, "--speculate", "off") == "none with --speculate off"


def test_a_draft_model_belongs_to_the_default_model(cli, small_toy, monkeypatch):
    model, small = small_toy(), small_toy("plain", "runaway")
    assert drafter_line(cli, model, "--draft-model", small) == f"the draft model in {small.name}"
    monkeypatch.setenv("MLXSERVE_DRAFT_MODEL", str(small))
    assert drafter_line(cli, model).startswith("none. --draft-model takes")
    monkeypatch.setenv("MLXSERVE_MODEL", str(model))
    assert drafter_line(cli, model) == f"the draft model in {small.name}"


def test_a_drafter_says_what_it_is(cli, small_toy, tmp_path):
    drafter = copy_with(small_toy(), tmp_path / "drafter", architectures=["DFlash2DraftModel"])
    assert drafter_line(cli, drafter).startswith("This is a DFlash 2 drafter")
    assert "dflash_config is missing" in drafter_line(cli, small_toy(), "--draft-model", drafter)
