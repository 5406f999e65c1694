import subprocess
import sys
from pathlib import Path


def test_the_compiler_in_a_new_process_as_in_a_worker():
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("compiler_cases.py")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
