"""Runs a real Valkey server for a test."""

from contextlib import contextmanager

from splitserve.rpc import network
from tests.support.programs import require
from tests.support.servers import Process


@contextmanager
def valkey(folder, *more_flags):
    """Start a server with a password on loopback, and yield its process.

    The process has an `address`, and a `url` with the password.
    """
    require("valkey-server")
    with network.bind("127.0.0.1", 0, flag="") as reserved:
        port = reserved.getsockname()[1]
        flags = "--bind", "127.0.0.1", "--port", port, "--save", "", "--requirepass", "hunter2"
        with Process(*flags, *more_flags, command=["valkey-server"], cwd=folder) as process:
            process.wait_for("Ready to accept")
            process.address = f"127.0.0.1:{port}"
            process.url = f"valkey://:hunter2@{process.address}"
            yield process
