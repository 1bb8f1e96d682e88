"""Which snapshot counts, what `pull` does about the others, and `inspect` before a download."""

import json
import shutil
import socket

import pytest
from huggingface_hub.utils import WeakFileLock

from mlxserve.config.settings import Settings
from mlxserve.errors import MlxserveError
from mlxserve.models import catalog
from mlxserve.models.hub import id_from_url
from mlxserve.models.hub_cache import repository_folder, snapshot_folder
from support.drafter_toys.qwen import build_mtp, build_qwen3_5
from support.harness import ANSWER

NAME, OLD, NEW = "team/toy", "a" * 40, "b" * 40


@pytest.fixture
def published(hub, small_toy):
    return hub.publish_copy(NAME, small_toy())


def find_local(name):
    return catalog.locate(name, Settings())


def point_main_at(commit):
    (repository_folder(NAME) / "refs").mkdir(exist_ok=True)
    (repository_folder(NAME) / "refs" / "main").write_text(commit)


def test_a_whole_snapshot_is_found_whatever_the_refs_say(small_toy):
    old = shutil.copytree(small_toy(), snapshot_folder(NAME, OLD))
    assert find_local(NAME).folder == old
    point_main_at(NEW)
    assert find_local(NAME).folder == old
    new = shutil.copytree(small_toy(), snapshot_folder(NAME, NEW))
    assert find_local(NAME).folder == new
    (new / "tokenizer.json").unlink()
    assert find_local(NAME).folder == old


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("tokenizer.jsonl", lambda file: file.unlink()),
        ("tokenizer_config.json", lambda file: file.resolve().unlink()),
        ("config.json", lambda file: file.write_text("")),
        ("model.safetensors", lambda file: file.write_bytes(file.read_bytes()[:-1])),
    ],
)
def test_a_damaged_snapshot_does_not_count_and_pull_repairs_it(hub, published, cli, name, damage):
    (published / "tokenizer.jsonl").write_text("[]")
    cli("pull", NAME)
    damage(snapshot_folder(NAME, OLD) / name)
    assert find_local(NAME) is None
    cli("pull", NAME)
    assert (find_local(NAME).folder / name).read_bytes() == (published / name).read_bytes()


def test_pull_keeps_an_edited_config(published, cli):
    cli("pull", NAME)
    here = find_local(NAME)
    (here.folder / "config.json").write_text(json.dumps(here.config | {"mine": 1}))
    cli("pull", NAME)
    assert find_local(NAME).config["mine"] == 1


def test_an_interrupted_update_leaves_the_older_snapshot_in_use(hub, published, cli):
    cli("pull", NAME)
    (published / "chat_template.jinja").write_text("{{ messages[0].content }}")
    hub.commit, hub.broken = NEW, "chat_template.jinja"
    with pytest.raises(MlxserveError, match="cannot be downloaded"):
        cli("pull", NAME)
    assert find_local(NAME).folder.name == OLD
    hub.broken = None
    assert "Updated team/toy from aaaaaaa to bbbbbbb" in cli("pull", NAME).stdout
    assert find_local(NAME).folder.name == NEW and hub.sent.count("model.safetensors") == 1


def test_pull_deletes_abandoned_parts_but_not_one_that_is_being_written(published, cli):
    blobs = repository_folder(NAME) / "blobs"
    blobs.mkdir(parents=True)
    for name in ("dead.incomplete", "dead.1234abcd.incomplete", "live.1234abcd.incomplete"):
        (blobs / name).touch()
    with WeakFileLock(blobs.parents[1] / ".locks" / blobs.parent.name / "live.lock"):
        cli("pull", NAME)
    assert [part.name for part in blobs.glob("*.incomplete")] == ["live.1234abcd.incomplete"]


@pytest.mark.parametrize("url", ["https://huggingface.co/team/toy/tree/main", "hf.co/team/toy"])
def test_pull_takes_a_url(published, cli, url):
    assert cli("pull", url).stdout.startswith("team/toy (")


@pytest.mark.parametrize(
    ("path", "cause"), [("datasets/a/b", "not a model's page"), ("a/b/tree/v2", "--revision v2")]
)
def test_a_url_of_something_else_is_refused(path, cause):
    with pytest.raises(MlxserveError, match=cause):
        id_from_url(f"https://huggingface.co/{path}")


@pytest.mark.parametrize("command", ["pull", "inspect"])
def test_a_hub_that_cannot_be_reached_is_named(hub, cli, monkeypatch, command):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", f"http://127.0.0.1:{port}")
    with pytest.raises(MlxserveError, match="hub cannot be reached"):
        cli(command, NAME)


def test_gguf_alone_is_not_downloaded(hub, published, cli):
    (published / "model.safetensors").rename(published / "toy-Q4_K_M.gguf")
    with pytest.raises(MlxserveError, match="only GGUF"):
        cli("pull", NAME)
    assert not hub.sent


@pytest.mark.parametrize(
    ("changes", "flags", "warning"),
    [
        ({"model_type": "novel"}, [], "mlx-lm lacks its architecture (novel)"),
        ({}, ["--memory-limit", "100KB"], "Raise --memory-limit"),
    ],
)
def test_pull_warns_before_it_downloads(hub, small_toy, cli, caplog, changes, flags, warning):
    hub.publish_copy(NAME, small_toy(), **changes)
    cli("pull", NAME, *flags)
    assert caplog.text.index(warning) < caplog.text.index("Downloading") and find_local(NAME)


def test_pull_warns_of_a_missing_template_and_otherwise_of_nothing(hub, published, cli, caplog):
    cli("pull", NAME)
    assert "WARNING" not in caplog.text
    bare = hub.publish_copy("team/base", published)
    (bare / "chat_template.jinja").unlink(missing_ok=True)
    options = json.loads((bare / "tokenizer_config.json").read_text())
    (bare / "tokenizer_config.json").write_text(json.dumps(options | {"chat_template": None}))
    cli("pull", "team/base")
    assert "team/base has no chat template" in caplog.text


@pytest.mark.parametrize("drafter", ["inline", "sidecar", "companion", "draft model"])
def test_inspect_says_the_same_before_a_download_as_after(hub, cli, small_toy, tmp_path, drafter):
    flags = []
    if drafter == "draft model":
        hub.publish_copy(NAME, small_toy())
        hub.publish_copy("team/small", small_toy("plain", "runaway"))
        flags = ["--draft-model", "team/small"]
    else:
        build_qwen3_5(hub.root / NAME, "stripped" if drafter == "companion" else drafter)
        build_mtp(hub.root / f"{NAME}-MTP-4bit")
    before = json.loads(cli("inspect", NAME, "--json", *flags).stdout)
    assert not any(name.endswith(".safetensors") for name in hub.sent)
    assert not list((tmp_path / "hub").glob("models--*"))
    for name in (NAME, *flags[1:]):
        cli("pull", name)
    after = json.loads(cli("inspect", NAME, "--json", *flags).stdout)
    assert before == after | {"downloaded": False, "folder": None}
    assert before["drafter"]["weight_bytes"] > 0


def test_an_embedder_comes_with_its_pooling_and_its_dense_layers(hub, encoders, cli, caplog):
    hub.publish_copy(NAME, encoders / "toy/gemma")
    assert json.loads(cli("inspect", NAME, "--json").stdout)["dimensions"] == 64
    cli("pull", NAME)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    (find_local(NAME).folder / "3_Dense/model.safetensors").unlink()
    assert find_local(NAME) is None
    cli("pull", NAME)
    assert json.loads(cli("inspect", NAME, "--json").stdout)["downloaded"]


def test_pull_warns_of_an_embedder_that_cannot_run(hub, encoders, cli, caplog):
    hub.publish_copy(NAME, encoders / "toy/bert", model_type="distilbert")
    cli("pull", NAME)
    assert "its type is distilbert" in caplog.text


def test_a_mirror_that_knows_no_commits_serves_a_first_start(hub, published, serve, cli):
    hub.knows_commits = False
    assert json.loads(cli("inspect", NAME, "--json").stdout)["fit"]["verdict"] == "fits"
    assert serve(NAME).chat(thinking_budget=0).content == ANSWER
    assert find_local(NAME).folder.name == OLD and hub.sent.count("model.safetensors") == 1


def test_a_download_from_a_mirror_that_breaks_off_does_not_count(hub, published, cli):
    hub.knows_commits, hub.broken = False, "tokenizer_config.json"
    with pytest.raises(MlxserveError, match="cannot be downloaded"):
        cli("pull", NAME)
    assert find_local(NAME) is None
    hub.broken = None
    cli("pull", NAME)
    assert (find_local(NAME).folder / "tokenizer_config.json").is_file()


def test_a_gated_models_error_gives_its_page(hub, published, cli):
    hub.is_gated = True
    with pytest.raises(MlxserveError, match=r"gated. Ask for access at https://huggingface.co/team/toy"):
        cli("pull", NAME)


@pytest.mark.parametrize("limited", ["/api/models/team/toy", "/revision/", "/tree/", "/model.safetensors"])
def test_a_rate_limit_is_waited_out(hub, published, cli, monkeypatch, limited):
    waits = []
    monkeypatch.setattr("time.sleep", waits.append)
    hub.rate_limits = {limited: 2}
    cli("pull", NAME)
    assert find_local(NAME) and hub.rate_limits == {limited: 0} and max(waits) >= 7


def test_a_rate_limit_that_lasts_is_named(hub, published, cli, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub.rate_limits = {"/api/": 1000}
    with pytest.raises(MlxserveError, match="too many requests"):
        cli("pull", NAME)


def test_a_name_that_is_no_id_gets_conversions_with_their_sizes(hub, cli):
    for name in (
        "Qwen3-4B-4bit",
        "Qwen3-4B-8bit",
        "Qwen3-8B-4bit",
        "Qwen3.5-4B-4bit",
        "Llama-3.2-1B-Instruct",
    ):
        (hub.root / "team" / name).mkdir(parents=True)
        (hub.root / "team" / name / "model.safetensors").write_bytes(bytes(2048 * (1 + ("8bit" in name))))
    for typed, suggested in {
        "qwen3:4b": ["team/Qwen3-4B-4bit  # 2.0 KB", "team/Qwen3-4B-8bit  # 4.1 KB"],
        "llama3.2": ["team/Llama-3.2-1B-Instruct  # 2.0 KB"],
        "nothing:1b": [],
    }.items():
        with pytest.raises(MlxserveError, match="not a Hugging Face id") as refusal:
            cli("pull", typed)
        assert str(refusal.value).split("\n  mlxserve pull ")[1:] == suggested
    assert not hub.sent
