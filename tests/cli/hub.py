"""A stand-in for the Hugging Face hub on loopback, so that a test can watch a first download."""

import hashlib
import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

MODEL = "test/tiny"
WARNING = "the hub has something to say"
_COMMIT = "a" * 40


@contextmanager
def hub_environment(model_folder, cache_folder):
    """Serve a folder as `MODEL`, and yield an environment that finds it with an empty cache."""
    files = {path.name: path.read_bytes() for path in model_folder.iterdir()}
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.files = files
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if name[:3] != "HF_"}
        environment["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        environment["HF_HOME"] = str(cache_folder)
        environment["no_proxy"] = "127.0.0.1"
        try:
            yield environment
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._send_headers()

    def do_GET(self):
        self.wfile.write(self._send_headers())

    def log_message(self, *args):
        pass

    def _send_headers(self):
        """Send the status and the headers, and return the body that goes with them."""
        body = self._content()
        self.send_response(404 if body is None else 200)
        body = body or b""
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", _digest(body))
        self.send_header("X-Repo-Commit", _COMMIT)
        self.send_header("X-HF-Warning", f"test; {WARNING}")
        self.end_headers()
        return body

    def _content(self):
        path = urlsplit(self.path).path
        files = self.server.files
        if path.startswith(f"/{MODEL}/resolve/"):
            return files.get(path.rpartition("/")[2])
        if path.startswith(f"/api/models/{MODEL}/tree/"):
            entries = [
                {"type": "file", "path": name, "size": len(content), "oid": _digest(content)}
                for name, content in files.items()
            ]
            return json.dumps(entries).encode()
        if path.startswith(f"/api/models/{MODEL}"):
            siblings = [{"rfilename": name} for name in files]
            return json.dumps({"id": MODEL, "sha": _COMMIT, "siblings": siblings}).encode()
        return None


def _digest(content):
    return hashlib.sha1(content).hexdigest()
