"""Runs scenarios on the fake GPU, from a test."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[4]


def all_kernels():
    """Return the names of the back end's Triton kernels, in order."""
    sources = "".join(path.read_text() for path in (ROOT / "kernels/gpu").glob("*.py"))
    defined = re.findall(r"@triton\.jit.*\ndef (\w+)", sources)
    # A kernel is subscripted with its grid. The other functions are called by kernels.
    return sorted(name for name in defined if f" {name}[" in sources)


def run_scenarios(scenarios, capability=None, cache=None):
    """Return the result that `scenarios.py` prints. Without a `cache`, no tile has been chosen."""
    command = [sys.executable, "-m", "tests.kernels.gpu.meta.scenarios"]
    command += [json.dumps(scenarios, default=str), *([str(capability)] if capability else [])]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    with tempfile.TemporaryDirectory() as folder:
        environment["XDG_CACHE_HOME"] = str(cache or folder)
        environment["FLASHINFER_WORKSPACE_BASE"] = folder
        environment["FLASHINFER_CUDA_ARCH_LIST"] = "9.0"
        result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    print(result.stderr)
    return json.loads(result.stdout.splitlines()[-1])
