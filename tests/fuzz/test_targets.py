"""Each fuzz target accepts its seeds, and survives a short run of atheris."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fuzz import TARGETS

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", TARGETS)
def test_the_seeds_pass(name):
    target = importlib.import_module(f"tests.fuzz.{name}")
    for seed in target.SEEDS:
        target.check(seed)


@pytest.mark.thorough
@pytest.mark.parametrize("name", TARGETS)
def test_a_short_run_finds_nothing(name, tmp_path):
    pytest.importorskip("atheris", reason="atheris has wheels only for x86-64")
    flags = f"--folder={tmp_path}", "-seed=1", "-runs=1500"
    command = [sys.executable, "-m", "tests.fuzz", name, *flags]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert "Done 1500 runs" in done.stderr
