"""Runs pytest in a separate process."""

import os
import subprocess
import sys


def assert_passes(*args, **environment):
    """Run pytest with these arguments and extra environment variables, and assert that it passes.

    It loads no conftest.py and few plugins, which take longer to import than many tests to run.
    """
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "timeout", *args]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"} | environment
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
