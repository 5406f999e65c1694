"""Processes of the release or of the current code, started with nothing but public flags.

Ports are chosen here and readiness is asked over HTTP, because log lines differ between versions.
"""

import contextlib
import socket

import httpx

from tests.support.servers import Process, wait_until


def reserve_port(stack):
    """Return a free loopback port, which stays reserved for a role until `stack` closes."""
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def http_client(port):
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)


def wait_until_ready(process: Process, http):
    """Wait until `/ready` answers 200. Fail with the process's log if it exits first."""

    def is_ready():
        assert process.popen.poll() is None, process.log
        with contextlib.suppress(httpx.TransportError):
            return http.get("/ready").is_success
        return False

    wait_until(is_ready, seconds=240, pause=0.1)
