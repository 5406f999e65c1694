"""The package installs and serves outside the checkout, with this environment's dependencies."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import Server

ROOT = Path(__file__).parents[2]
PIP = sys.executable, "-m", "pip", "--quiet"
OFFLINE = "--no-deps", "--no-build-isolation", "--no-index"


def install(requirement, site):
    """Install a requirement into `site`, and return the contents of its files by relative path."""
    command = [*PIP, "install", *OFFLINE, "--no-compile", "--target", site, requirement]
    subprocess.run(command, check=True)
    files = {
        path.relative_to(site): path.read_bytes() for path in site.rglob("*") if path.is_file()
    }
    origin_files = "RECORD", "direct_url.json"  # These record where the package came from.
    return {path: data for path, data in files.items() if path.name not in origin_files}


@pytest.mark.thorough
def test_a_wheel_and_a_clone_install_the_same_files_and_they_serve(tiny, tmp_path):
    leave_out = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "tests")
    copy = shutil.copytree(ROOT, tmp_path / "copy", symlinks=True, ignore=leave_out)
    git = "git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.com"
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "A copy"]):
        subprocess.run([*git, *command], check=True)
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, copy], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    assert install(wheel, site) == install(f"git+{copy.as_uri()}", tmp_path / "from_git")
    shutil.rmtree(copy)

    installed = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    code = "import splitserve.kernels.interface as module; print(module.__file__)"
    module_path = subprocess.check_output([sys.executable, "-c", code], text=True, **installed)
    assert str(site) in module_path
    with Server(tiny, command=[site / "bin" / "splitserve"], **installed) as server:
        assert server.client.generate(range(50), max_tokens=2).finish.trace.transferred == 49
        assert "<title>" in server.http.get("/docs").text
        assert "fetch(" in server.http.get("/static/api.js").text
