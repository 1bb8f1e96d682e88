"""What is downloaded with a model, and when, against a stand-in hub on loopback."""

import pytest

from mlxserve.config.settings import Settings
from mlxserve.errors import MlxserveError
from mlxserve.models import catalog
from mlxserve.models.drafters.choice import choose_drafter
from mlxserve.models.fetch import fetch_default
from mlxserve.models.table import ModelTable
from support.drafter_configs import DFLASH, HEAD, QWEN, save_tensors, with_text, write

NAME, COMPANION = "team/Qwen3.5-4B-8bit", "team/Qwen3.5-4B-MTP-4bit"


def start(**settings):
    settings = Settings(model=NAME, **settings)
    return choose_drafter(fetch_default(ModelTable(settings)).checkpoint, settings, may_download=True)


def restart(hub, **settings):
    hub.asked.clear()
    drafter = start(**settings)
    assert not hub.asked
    return drafter


@pytest.mark.parametrize("file", ["mtp/weights.safetensors", "extra/head.safetensors"])
def test_a_sidecar_comes_with_its_model(hub, file):
    config = QWEN | {"mlx_lm_extra_tensors": {"mtp_file": "extra/head.safetensors"}}
    save_tensors(hub.publish(NAME, config) / file, "mtp.fc.weight")
    hub.publish(COMPANION, HEAD)
    head = start()
    assert head.files == (head.checkpoint.folder / file,) and not any(COMPANION in path for path in hub.asked)
    assert restart(hub).files == head.files


def test_the_first_download_fetches_the_companion(hub, caplog):
    hub.publish(NAME, QWEN)
    hub.publish(COMPANION, HEAD)
    assert start().checkpoint.name == COMPANION and f"keeps in {COMPANION}" in caplog.text
    assert restart(hub).checkpoint.name == COMPANION


def test_no_weights_are_fetched_that_would_not_be_used(hub):
    hub.publish(NAME, QWEN)
    hub.publish(COMPANION, HEAD)
    hub.publish("team/eagle", {"model_type": "llama", "speculators_model_type": "eagle3"})
    with pytest.raises(MlxserveError, match="team/eagle is an EAGLE drafter"):
        start(draft_model="team/eagle")
    assert all(NAME in path for path in hub.asked if "safetensors" in path)


@pytest.mark.parametrize("config", [QWEN, with_text(HEAD, hidden_size=64)])
def test_only_a_companion_that_fits_is_downloaded(hub, config):
    hub.publish(NAME, QWEN)
    hub.publish(COMPANION, config)
    hub.publish("team/Qwen3.5-4B-MTP-8bit", HEAD)
    assert start().checkpoint.name == "team/Qwen3.5-4B-MTP-8bit"
    assert not any(COMPANION in path and "safetensors" in path for path in hub.asked)


@pytest.mark.parametrize(("broken", "said"), [(None, "publisher has none"), (COMPANION, "Could not fetch")])
def test_a_model_starts_without_a_companion_and_pull_adds_it(hub, cli, caplog, broken, said):
    hub.publish(NAME, QWEN)
    hub.broken = broken
    assert start() is None and said in caplog.text
    hub.broken = None
    hub.publish(COMPANION, HEAD)
    assert restart(hub) is None
    cli("pull", NAME)
    assert restart(hub).checkpoint.name == COMPANION


@pytest.mark.parametrize("commit", ["a" * 40, "b" * 40])
def test_pull_adds_the_sidecar_to_the_revision_that_it_leaves_in_use(hub, cli, commit):
    save_tensors(hub.publish(NAME, QWEN) / "mtp.safetensors", "mtp.fc.weight")
    folder = catalog.fetch(NAME, Settings()).folder
    assert restart(hub) is None
    hub.commit = commit
    cli("pull", NAME)
    assert restart(hub).files == (folder.with_name(commit) / "mtp.safetensors",)


def test_pull_succeeds_offline(hub, cli, monkeypatch, caplog):
    hub.publish(NAME, QWEN)
    start()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert f"{NAME} (" in cli("pull", NAME).stdout
    assert "hub cannot be reached" in caplog.text


def test_no_head_is_sought_for_another_architecture(hub):
    hub.publish(NAME, QWEN)
    (write(hub.root / NAME, QWEN | {"model_type": "qwen3_next"}) / "mtp.safetensors").touch()
    assert start() is None and not any("mtp" in path.lower() for path in hub.asked)


def test_a_drafter_needs_no_tokenizer_and_gets_no_code(hub):
    (hub.publish(NAME, QWEN) / "model.py").write_text("# the model's")
    (hub.publish("team/dflash", DFLASH) / "dflash.py").write_text("# the drafter's")
    settings = {"draft_model": "team/dflash", "trust_remote_code": True}
    folder = start(**settings).checkpoint.folder
    assert sorted(file.name for file in folder.iterdir()) == ["config.json", "model.safetensors"]
    assert (catalog.locate(NAME, Settings()).folder / "model.py").exists()
    assert restart(hub, **settings).kind == "dflash"
