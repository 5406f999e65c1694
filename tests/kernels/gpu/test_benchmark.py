"""The GPU benchmark, rehearsed on the CPU."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.thorough
def test_the_benchmark_reaches_every_check_in_a_rehearsal():
    command = [sys.executable, "-m", "benchmarks.gpu", "--rehearse"]
    result = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert "FAILED" not in result.stdout
    assert "transfer, 4k prompt" in result.stdout, result.stderr
