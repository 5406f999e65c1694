"""The compiling of the Triton kernels for real GPUs, which needs none."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.servers import at_once


def test_every_launch_compiles_for_ampere_and_hopper_within_shared_memory():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}

    def compile_for(capability):
        command = [sys.executable, "-m", "tests.kernels.gpu.compile_ahead", capability]
        root = Path(__file__).parents[3]
        return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)

    for result in at_once(compile_for, ["80", "90"]):
        assert result.returncode == 0, result.stdout + result.stderr
