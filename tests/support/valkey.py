"""Runs a real Valkey server for a test."""

from contextlib import contextmanager

from splitserve.rpc import network
from tests.support.programs import require
from tests.support.servers import Process


@contextmanager
def valkey(folder):
    """Start a server with a password on loopback, and yield its process, which has a `url`."""
    require("valkey-server")
    with network.bind("127.0.0.1", 0, flag="") as reserved:
        port = reserved.getsockname()[1]
        flags = "--bind", "127.0.0.1", "--port", port, "--save", "", "--requirepass", "hunter2"
        with Process(*flags, command=["valkey-server"], cwd=folder) as process:
            process.wait_for("Ready to accept")
            process.url = f"valkey://:hunter2@127.0.0.1:{port}"
            yield process
