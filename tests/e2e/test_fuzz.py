"""No request that schemathesis generates from the OpenAPI schema causes a server error."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import Server
from tests.support.speeds import by_speed


@pytest.mark.timeout(600)
@pytest.mark.parametrize("phase", by_speed(["fuzzing", "coverage"], thorough=["fuzzing"]))
def test_schemathesis_finds_no_server_error(tiny, phase, tmp_path):
    """The model is tiny and its context is short, so that most requests run to their end."""
    with Server(tiny, "--served-model-name", "m", "--context-length", 48) as server:
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
            "--checks=not_a_server_error",
            "--max-examples=25",
            "--generation-deterministic",
            f"--phases={phase}",
            "--suppress-health-check=all",
        ]
        result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        server.wait_until_idle()
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Tested: 26" in result.stdout
