"""SIGINT stops a client command even if it was ignored at the start, as in a background job."""

import json
import signal
import socket

import pytest

from tests.support.servers import COMMAND, Process

IGNORING_SIGINT = "sh", "-c", 'trap "" INT; exec "$@"', "sh", *COMMAND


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
