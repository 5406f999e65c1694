"""SIGINT stops a command quietly at any time, even if it was ignored as in a background job."""

import json
import os
import signal
import socket
import sys

import psutil
import pytest

from tests.support.servers import COMMAND, Process, is_gone, wait_until

IGNORING_SIGINT = "sh", "-c", 'trap "" INT; exec "$@"', "sh", *COMMAND
# This runs the command line, and interrupts it as it imports the module in the first argument.
INTERRUPTING_AN_IMPORT = """
import runpy, signal, sys
module = sys.argv.pop(1)
def interrupt(event, args):
    if event == "import" and args[0] == module:
        signal.raise_signal(signal.SIGINT)
sys.addaudithook(interrupt)
runpy.run_module("splitserve", run_name="__main__")
"""


@pytest.mark.parametrize(
    "line",
    [
        "chat --grpc-port {port}",
        "top --port {port}",
        "bench http://127.0.0.1:{port}",
        "batch in out --url http://127.0.0.1:{port}",
    ],
)
def test_sigint_stops_a_command_that_waits_for_its_server(line, tmp_path):
    request = {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "a"}}
    (tmp_path / "in").write_text(json.dumps(request))
    with socket.create_server(("127.0.0.1", 0)) as silent_server:
        silent_server.settimeout(120)
        args = line.format(port=silent_server.getsockname()[1]).split()
        with Process(*args, command=IGNORING_SIGINT, cwd=tmp_path) as process:
            connection, _ = silent_server.accept()
            with connection:
                process.popen.send_signal(signal.SIGINT)
                assert process.popen.wait(60) == 130
            assert "Traceback" not in process.log


@pytest.mark.parametrize(
    "line",
    [
        "splitserve.errors --help",
        "argparse serve",
        "grpc chat",
        "rich top",
        "aiohttp bench http://127.0.0.1:1",
        "numpy gateway --port 0 --model {tiny} --decode-workers 127.0.0.1:1",
    ],
)
def test_sigint_during_an_import_is_quiet(line, tiny):
    command = sys.executable, "-c", INTERRUPTING_AN_IMPORT
    with Process(*line.format(tiny=tiny).split(), command=command) as process:
        assert (process.popen.wait(120), process.log) == (130, "")


def test_sigint_during_a_download_is_quiet(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        silent_hub.settimeout(120)
        environment = {name: value for name, value in os.environ.items() if name[:3] != "HF_"}
        environment["HF_ENDPOINT"] = f"http://127.0.0.1:{silent_hub.getsockname()[1]}"
        environment |= {"HF_HOME": str(tmp_path), "no_proxy": "127.0.0.1"}
        with Process("serve", "--model=a/b", "--port=0", env=environment) as process:
            connection, _ = silent_hub.accept()
            with connection:
                process.popen.send_signal(signal.SIGINT)
                assert (process.popen.wait(60), process.log) == (130, "")


def test_sigint_to_the_group_as_children_start_is_quiet_and_leaves_none(tiny):
    with Process("serve", "--model", tiny, "--port=0", start_new_session=True) as process:
        serve = psutil.Process(process.popen.pid)
        wait_until(lambda: len(serve.children()) == 3, pause=0.001)
        children = serve.children()
        os.killpg(serve.pid, signal.SIGINT)
        assert (process.popen.wait(60), process.log) == (130, "")
        assert all(map(is_gone, children))
