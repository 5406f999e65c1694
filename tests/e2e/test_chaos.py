"""A fleet passes the checks of benchmarks.chaos while faults are injected at random."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def can_make_namespaces():
    if not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        return False
    trial = "unshare --net ip link add hub type bridge"
    return subprocess.run(trial.split(), capture_output=True).returncode == 0


@pytest.mark.timeout(600)  # Its many restarts are several times slower on a busy machine.
def test_a_short_chaos_run(tiny):
    """The faults include network partitions if this process may make network namespaces."""
    command = [sys.executable, "-m", "benchmarks.chaos", f"--model={tiny}", "--requests=160"]
    command += ["--unquantized"]
    command += ["--namespaces", "--faults=5"] if can_make_namespaces() else ["--faults=3"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stdout + result.stderr
