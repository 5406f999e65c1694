"""The private server of an `Engine`, in a process that behaves like a daemon."""

import subprocess
import sys

DAEMON = """
import os, sys
from splitserve.client.http import fetch_json
from splitserve.client.local_server import LocalServer

os.close(0)
os.close(1)
server = LocalServer(["--model", sys.argv[1]])
child = os.fork()
if child == 0:
    server.stop()  # An Engine's finalizer does this when a forked process exits.
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
assert fetch_json(server.url + "/server_info", server.api_key)["workers"]
server.stop()
"""


def test_it_starts_without_standard_streams_and_outlives_a_fork_of_its_owner(tiny):
    command = [sys.executable, "-c", DAEMON, tiny]
    result = subprocess.run(command, stderr=subprocess.PIPE, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
