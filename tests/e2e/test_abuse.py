"""The short form of the abuse benchmark, which judges outcomes, memory and CPU time."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_no_request_hurts_another(smol):
    command = [sys.executable, "-m", "benchmarks.abuse", "--short"]
    root = Path(__file__).parents[2]
    result = subprocess.run(command, capture_output=True, text=True, cwd=root)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.endswith("No request hurt another.\n")
