"""`mlxserve rm`."""

import json
import shutil
import socket

import pytest
from huggingface_hub.utils import WeakFileLock

from mlxserve.cache.folder import conversations_of
from mlxserve.errors import MlxserveError
from mlxserve.models.hub_cache import repository_folder, snapshot_folder
from mlxserve.system.host import format_bytes
from support.adapters import train
from support.harness import filler, user

NAME = "team/toy"


@pytest.fixture(autouse=True)
def no_server(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLXSERVE_PORT", str(closed.getsockname()[1]))


@pytest.fixture
def download(small_toy):
    return lambda name=NAME: shutil.copytree(small_toy(), snapshot_folder(name, "a" * 40))


def test_it_asks_first_and_says_what_it_freed(cli, download, monkeypatch):
    snapshot = download()
    size = format_bytes(sum(file.stat().st_size for file in snapshot.iterdir()))
    with pytest.raises(MlxserveError, match="no terminal"):
        cli("rm", NAME, typed="y\n")
    monkeypatch.setattr("mlxserve.cli.downloads._has_terminal", lambda: True)
    with pytest.raises(MlxserveError, match="Nothing was deleted"):
        cli("rm", NAME, typed="\n")
    assert snapshot.exists()
    assert f"freed {size}" in cli("rm", NAME, typed="y\n").stdout
    assert not repository_folder(NAME).exists()
    with pytest.raises(MlxserveError, match="not in Hugging Face"):
        cli("rm", NAME, "--yes")


def test_a_head_and_a_model_with_the_same_commit_stay(cli, download):
    download()
    head, twin = download(f"{NAME}-MTP-4bit"), download("other/toy")
    assert f"mlxserve rm {NAME}-MTP-4bit" in cli("rm", NAME, "--yes").stdout
    assert head.exists() and twin.exists()


def test_a_users_own_folder_stays(cli, small_toy, tmp_path):
    folder = shutil.copytree(small_toy(), tmp_path / "mine" / NAME)
    repository_folder("team/moved").parent.mkdir()
    repository_folder("team/moved").symlink_to(folder)
    for name in (folder, NAME, "team/moved"):
        with pytest.raises(MlxserveError, match=f"It is at {folder}"):
            cli("rm", name, "--yes", "--models-dir", tmp_path / "mine")
    assert (folder / "model.safetensors").exists()


def test_an_unfinished_download_goes_unless_it_is_running(cli):
    repository = repository_folder(NAME)
    (repository / "blobs").mkdir(parents=True)
    (repository / "blobs" / "etag.1234abcd.incomplete").write_bytes(bytes(5))
    lock = WeakFileLock(repository.parent / ".locks" / repository.name / "etag.lock")
    with lock, pytest.raises(MlxserveError, match="being downloaded"):
        cli("rm", NAME, "--yes")
    assert "freed 5 B" in cli("rm", NAME, "--yes").stdout


def test_a_running_server_keeps_what_it_needs_and_unloads_the_rest(cli, download, serve, small_toy, tmp_path):
    download("team/default")
    shutil.copytree(small_toy("plain", "runaway"), snapshot_folder(NAME, "a" * 40))
    root = tmp_path / "conversations"
    server = serve("team/default", cache_dir=root)
    flags = ("--yes", "--port", server.url.rpartition(":")[2], "--cache-dir", root)
    with pytest.raises(MlxserveError, match="default model of the server"):
        cli("rm", "team/default", *flags)
    stream, reply_id = server.start_thinking([user(filler(600))], model=NAME)
    with pytest.raises(MlxserveError, match="is answering a request"):
        cli("rm", NAME, *flags)
    server.http.post(f"/v1/requests/{reply_id}/answer-now")
    list(stream)
    server.chat([user(filler(700, "other"))], model=NAME, thinking_budget=0)
    cli("rm", NAME, *flags)
    assert [model["name"] for model in server.http.get("/api/ps").json()["models"]] == ["team/default"]
    server.stop()
    assert not conversations_of(root, NAME) and not repository_folder(NAME).exists()


def test_an_unfinished_download_is_found_by_a_short_name(cli, download):
    (download("team/Half") / "model.safetensors").unlink()
    cli("rm", "half", "--yes")
    assert not repository_folder("team/Half").exists()


def test_the_base_of_a_running_default_adapter_stays(cli, download, serve, tmp_path):
    adapter = train(download(), tmp_path / "models" / "mine")
    config = json.loads((file := adapter / "adapter_config.json").read_text())
    file.write_text(json.dumps(config | {"model": NAME}))
    flags = ("--yes", "--models-dir", adapter.parent)
    server = serve(adapter, models_dir=[adapter.parent])
    with pytest.raises(MlxserveError, match="default model of the server"):
        cli("rm", NAME, *flags, "--port", server.url.rpartition(":")[2])
    assert "adapter mine cannot run" in cli("rm", NAME, *flags).stderr
    with pytest.raises(MlxserveError, match=f"base model of mine.*pull {NAME}"):
        cli("inspect", adapter)
