"""Installed outside the checkout, with this environment's dependencies."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import Server

ROOT = Path(__file__).parents[2]
PIP = sys.executable, "-m", "pip", "--quiet"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_serves(source, tiny, tmp_path):
    leave_out = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "tests")
    copy = shutil.copytree(ROOT, tmp_path / "copy", symlinks=True, ignore=leave_out)
    offline = "--no-deps", "--no-build-isolation", "--no-index"
    if source == "wheel":
        subprocess.run([*PIP, "wheel", *offline, "--wheel-dir", tmp_path, copy], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = "git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.com"
        for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "A copy"]):
            subprocess.run([*git, *command], check=True)
        requirement = f"git+{copy.as_uri()}"
    site = tmp_path / "site"
    subprocess.run([*PIP, "install", *offline, "--target", site, requirement], check=True)
    shutil.rmtree(copy)

    installed = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    code = "import splitserve.kernels.interface as module; print(module.__file__)"
    assert str(site) in subprocess.check_output(
        [sys.executable, "-c", code], text=True, **installed
    )
    with Server(tiny, command=[site / "bin" / "splitserve"], **installed) as server:
        assert server.client.generate(range(50), max_tokens=2).finish.trace.transferred == 49
