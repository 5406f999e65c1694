"""An OpenAI-compatible server with no model, which misbehaves as it is told."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def event(**fields):
    return b"data: " + json.dumps(fields).encode() + b"\n\n"


def text(content):
    return event(choices=[{"delta": {"content": content}}])


def ending(tokens):
    usage = {"prompt_tokens": 10, "completion_tokens": tokens}
    return event(choices=[], usage=usage) + b"data: [DONE]\n\n"


class Faulty(ThreadingHTTPServer):
    """A server that calls `fault(handler, number)` for each request, counted from 1.

    The fault may answer the request itself, and then returns True.
    """

    request_queue_size = 256

    def __init__(self, fault=None, key=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.fault = fault
        self.key = key
        self.bodies = []
        self.lock = threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if not self._refused("/v1/models"):
            self.answer(b'{"data": [{"id": "listed"}]}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server = self.server
        if self._refused("/v1/chat/completions"):
            return
        if body["messages"][0]["content"] != "Hello.":  # The warm-up is spared.
            with server.lock:
                server.bodies.append(body)
                number = len(server.bodies)
            if server.fault and server.fault(self, number):
                return
        self.answer(text("a") + text("b") + ending(body["max_tokens"]))

    def _refused(self, path):
        offered = self.headers["Authorization"]
        if self.server.key and offered != f"Bearer {self.server.key}":
            return self.answer(json.dumps({"error": f"{offered} is wrong"}).encode(), 401)
        return self.path != path and self.answer(b"<html>", 404)

    def answer(self, data, status=200, missing=0):
        self.send_response(status)
        self.send_header("Content-Length", str(len(data) + missing))
        self.end_headers()
        self.wfile.write(data)
        return True

    def log_message(self, *line):
        pass
