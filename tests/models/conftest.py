"""A stand-in for the Hugging Face hub, on loopback."""

import hashlib
import json
import os
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.drafter_configs import write


class Hub(ThreadingHTTPServer):
    """Serves the publisher/name folders under `root`."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.asked, self.commit, self.broken = root, [], "a" * 40, None
        self.sent = []
        """The files that were sent whole."""
        self.knows_commits, self.is_gated = True, False
        self.rate_limits = {}
        """For a part of a path, how many requests still get a 429."""

    def publish(self, name, config):
        folder = write(self.root / name, config)
        if config["model_type"] == "qwen3_5":
            (folder / "tokenizer.json").write_text("{}")
        return folder

    def publish_copy(self, name, folder, **changes):
        file = shutil.copytree(folder, self.root / name) / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))
        return file.parent


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        limits = self.server.rate_limits
        if limited := next((part for part, count in limits.items() if count and part in self.path), None):
            limits[limited] -= 1
            return self.reply(429, **{"Retry-After": 7})
        if sought := re.match(r"/api/models\?.*search=(\w+)", self.path):
            names = sorted(str(at.relative_to(self.server.root)) for at in self.server.root.glob("*/*"))
            return self.reply(
                200, json.dumps([{"id": at} for at in names if sought[1] in at.lower()]).encode()
            )
        name, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/?]+)([^?]*).*", self.path).groups()
        folder = self.server.root / name
        files = {str(at.relative_to(folder)): at.read_bytes() for at in folder.rglob("*") if at.is_file()}
        commit = stated[0] if (stated := re.search(r"[a-f]{40}", rest)) else self.server.commit
        if stated and not self.server.knows_commits:
            return self.reply(404)
        if self.server.is_gated and rest.startswith("/resolve/"):
            return self.reply(401, **{"X-Error-Code": "GatedRepo"})
        if rest.startswith("/tree/"):
            listing = [{"type": "file", "path": at, "size": len(files[at]), "oid": "0"} for at in files]
            body = json.dumps(listing).encode()
        elif rest.startswith("/resolve/"):
            body = files.get(rest.split("/", 3)[3])
        else:
            siblings = [{"rfilename": at, "size": len(files[at])} for at in files]
            body = json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode()
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if self.server.broken in (name, rest.rpartition("/")[2]):
            self.send_response(400)
        elif not files or body is None:
            self.send_response(404)
            self.send_header("X-Error-Code", "EntryNotFound" if files else "RepoNotFound")
        elif wanted:
            self.send_response(206)
            body = body[int(wanted[1]) : int(wanted[2]) + 1]
        else:
            self.send_response(200)
            if self.command == "GET" and rest.startswith("/resolve/"):
                self.server.sent.append(rest.split("/", 3)[3])
        body = body or b""
        self.send_header("Content-Length", len(body))
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.end_headers()
        return body

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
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
