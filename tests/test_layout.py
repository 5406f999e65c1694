"""The source tree shadows no installed package, and its light entry points load no torch."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("folder", ["kernels", "proto"])
def test_folders_do_not_shadow_installed_packages(folder):
    # From the root, a regular package named `kernels` breaks every transformers model import.
    assert (ROOT / folder).is_dir()
    assert not (ROOT / folder / "__init__.py").exists()


def test_the_client_and_the_command_line_load_no_torch():
    code = (
        "import sys, splitserve.cli.main, splitserve.cli.serve; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
