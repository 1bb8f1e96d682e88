"""What is downloaded with a model, and when, against a stand-in hub on loopback."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from drafter_configs import DFLASH, HEAD, QWEN, save_tensors, with_text, write

from mlxserve.config.settings import Settings
from mlxserve.errors import MlxserveError
from mlxserve.models import catalog
from mlxserve.models.drafters.choice import choose_drafter
from mlxserve.models.fetch import fetch_default_model

NAME, COMPANION = "team/Qwen3.5-4B-8bit", "team/Qwen3.5-4B-MTP-4bit"


class Hub(ThreadingHTTPServer):
    """Serves the publisher/name folders under `root`."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.asked, self.commit, self.broken = root, [], "a" * 40, None

    def publish(self, name, config):
        folder = write(self.root / name, config)
        if config["model_type"] == "qwen3_5":
            (folder / "tokenizer.json").write_text("{}")
        return folder


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        name, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/?]+)([^?]*).*", self.path).groups()
        folder = self.server.root / name
        files = {str(at.relative_to(folder)): at.read_bytes() for at in folder.rglob("*") if at.is_file()}
        commit = stated[0] if (stated := re.search(r"[a-f]{40}", rest)) else self.server.commit
        if rest.startswith("/tree/"):
            listing = [{"type": "file", "path": at, "size": len(files[at]), "oid": "0"} for at in files]
            body = json.dumps(listing).encode()
        elif rest.startswith("/resolve/"):
            body = files.get(rest.split("/", 3)[3])
        else:
            body = json.dumps({"id": name, "sha": commit}).encode()
        if name == self.server.broken:
            self.send_response(400)
        elif not files or body is None:
            self.send_response(404)
            self.send_header("X-Error-Code", "EntryNotFound" if files else "RepoNotFound")
        else:
            self.send_response(200)
        body = body or b""
        self.send_header("Content-Length", len(body))
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "mlxserve")
    with Hub(tmp_path / "published") as server:
        url = f"http://127.0.0.1:{server.server_port}"
        constants = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def start(**settings):
    settings = Settings(model=NAME, **settings)
    return choose_drafter(fetch_default_model(settings), settings, may_download=True)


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


def test_pull_adds_the_sidecar_of_the_revision_that_is_here(hub, cli):
    save_tensors(hub.publish(NAME, QWEN) / "mtp.safetensors", "mtp.fc.weight")
    folder = catalog.fetch(NAME, Settings()).folder
    assert restart(hub) is None
    hub.commit = "b" * 40
    cli("pull", NAME)
    assert restart(hub).files == (folder / "mtp.safetensors",)


def test_pull_succeeds_offline(hub, cli, monkeypatch):
    hub.publish(NAME, QWEN)
    start()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert f"{NAME} (" in cli("pull", NAME).stdout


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
