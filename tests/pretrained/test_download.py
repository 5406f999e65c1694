import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from splitserve.errors import StartupError
from splitserve.pretrained import checkpoint

COMMIT, OLDER = "b" * 40, "a" * 40
FILES = {
    "config.json": b'{"model_type": "llama"}',
    "tokenizer.json": b"{}",
    "model.safetensors": b"weights",
    "model.onnx": b"not wanted",
}


class LaggingMirror(BaseHTTPRequestHandler):
    """Its page about the model names a commit that it does not have."""

    def do_GET(self):
        listing = [{"type": "file", "path": n, "size": len(b), "oid": n} for n, b in FILES.items()]
        pages = {
            "/api/models/org/model/revision/main": json.dumps({"id": "org/model", "sha": OLDER}),
            f"/api/models/org/model/tree/{COMMIT}": json.dumps(listing),
        }
        bodies = {path: page.encode() for path, page in pages.items()} | {
            f"/org/model/resolve/{revision}/{name}": body
            for revision in ("main", COMMIT)
            for name, body in FILES.items()
        }
        body = bodies.get(self.path.partition("?")[0], b"")
        self.send_response(200 if body else 404)
        if not body and "/resolve/" in self.path:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), LaggingMirror) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield
        server.shutdown()


def test_a_model_comes_from_a_lagging_mirror_and_then_opens_offline(mirror, monkeypatch):
    folder = checkpoint.fetch("org/model", weights=True)
    found = {file.name: file.read_bytes() for file in folder.iterdir()}
    assert found == {name: body for name, body in FILES.items() if name != "model.onnx"}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert checkpoint.fetch("org/model", weights=True) == folder


def test_a_model_given_as_an_adapter_is_told_what_it_lacks(mirror):
    with pytest.raises(StartupError, match=r"org/model has no adapter_config\.json"):
        checkpoint.fetch_adapter("org/model")
