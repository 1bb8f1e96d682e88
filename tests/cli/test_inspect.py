"""`mlxserve inspect` says whether a model fits, and which drafter it uses or how to get one."""

import json
import shutil

import mlx_lm
import pytest

from mlxserve.errors import MlxserveError
from mlxserve.models.tensorfile import RawTensor, write_tensors
from mlxserve.system import macos
from support.drafter_toys.qwen import build_qwen3_5
from support.harness import ANSWER


def drafter_line(cli, *words):
    [line] = [line for line in cli("inspect", *words).stdout.splitlines() if line.startswith("Drafter")]
    return line.removeprefix("Drafter").strip()


def copy_with(source, folder, **changes):
    file = shutil.copytree(source, folder) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return folder


def test_a_head_that_is_lacking_and_then_there(cli, tmp_path, monkeypatch):
    name = "team/Qwen3.5-4B-4bit"
    folder = build_qwen3_5(tmp_path / name, "sidecar")
    head = (folder / "mtp.safetensors").rename(tmp_path / "head")
    monkeypatch.setenv("MLXSERVE_MODELS_DIR", str(tmp_path))
    assert drafter_line(cli, name).endswith(f"mlxserve pull {name}")
    with (folder / "mtp.safetensors").open("wb") as file:
        write_tensors(file, {"mtp.fc.weight": RawTensor("U8", (1,), b"0")}, {})
    assert drafter_line(cli, name).startswith("refused. Cannot use the MTP head")
    head.replace(folder / "mtp.safetensors")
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


def report(cli, *words):
    return json.loads(cli("inspect", "--json", *words).stdout)


def test_the_verdict_turns_at_the_byte_at_which_the_server_refuses(cli, serve, small_toy):
    needed = report(cli, small_toy())["fit"]["needed_bytes"]
    assert report(cli, small_toy(), "--memory-limit", needed)["fit"]["verdict"] == "fits"
    assert report(cli, small_toy(), "--memory-limit", needed - 1)["fit"]["verdict"] == "too_large"
    assert serve(small_toy(), memory_limit=needed).chat(thinking_budget=0).content == ANSWER
    with pytest.raises(MlxserveError, match="Raise --memory-limit"):
        serve(small_toy(), memory_limit=needed - 1)


def test_a_model_that_fits_only_with_its_experts_streamed(cli, toy):
    words = (toy("moe"), "--dtype", "float32")
    streamed = report(cli, *words)["fit"]["streamed_bytes"]
    short = (*words, "--memory-limit", streamed)
    assert "It will stream its experts from disk." in cli("inspect", *short).stdout
    assert "With --stream-experts it needs" in cli("inspect", *short, "--no-stream-experts").stdout
    assert "too large." in cli("inspect", *words, "--memory-limit", streamed - 1).stdout


def test_a_drafters_weights_count(cli, small_toy):
    alone, small = report(cli, small_toy()), small_toy("plain", "runaway")
    both = report(cli, small_toy(), "--draft-model", small, "--memory-limit", alone["fit"]["needed_bytes"])
    assert both["drafter"]["weight_bytes"] == report(cli, small)["weight_bytes"]
    assert both["fit"]["verdict"] == "too_large"
    assert "It fits without --draft-model" in both["fit"]["explanation"]


def test_a_model_over_metals_working_set_is_told_the_remedy(cli, toy, monkeypatch):
    monkeypatch.setattr("mlxserve.runner.memory.machine_capacity", lambda: 900_000)
    monkeypatch.setattr("mlxserve.system.macos.gpu_working_set", lambda: 900_000)
    assert "sudo sysctl iogpu.wired_limit_mb=" in cli("inspect", toy()).stdout


@pytest.mark.skipif(macos.runs_on_gpu(), reason="Metal runs experts in any precision")
def test_experts_that_a_cpu_cannot_run_are_not_promised(cli, small_toy, tmp_path):
    mlx_lm.convert(str(small_toy("moe")), str(half := tmp_path / "half"), dtype="bfloat16", dequantize=True)
    needed = report(cli, half, "--dtype", "float32")["fit"]["needed_bytes"]
    short = report(cli, half, "--memory-limit", needed - 1, "--no-stream-experts")["fit"]
    assert short["needed_bytes"] == needed and short["verdict"] != "fits"
    with pytest.raises(MlxserveError, match="only in float32"):
        cli("inspect", half, "--dtype", "bfloat16")
