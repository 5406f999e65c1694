"""The last release, taken from git history so that tests can run it beside the current code."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

COMMIT = "f408af91788963e1e70193183444ef7fdba366ce"
REPOSITORY = Path(__file__).parents[2]


@dataclass(frozen=True)
class Release:
    """A copy of the release's files. Run it as `Process(..., command=command, env=environment)`."""

    folder: Path

    # Without -P the working directory, which holds the current code, would be searched first.
    python = (sys.executable, "-P")
    command = (*python, "-m", "splitserve")

    @property
    def environment(self):
        """The variables that make `python` and `command` import the release's code."""
        return os.environ | {"PYTHONPATH": str(self.folder)}


def export_release(folder):
    """Copy the release from git history into `folder`, and return it as a `Release`.

    If the history lacks the commit, skip the calling test. In CI, fail it.
    """
    git = ["git", "-C", REPOSITORY]
    if not _succeeds([*git, "cat-file", "-e", f"{COMMIT}^{{commit}}"]):
        reason = (
            f"the release ({COMMIT[:7]}) is not in git history:"
            " use a git clone, and run `git fetch --unshallow` if it is shallow"
        )
        if os.environ.get("CI"):
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)
    folder = Path(folder).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    archive = subprocess.run([*git, "archive", COMMIT], stdout=subprocess.PIPE, check=True)
    # The whole tree is needed, since splitserve/ has symlinks to the folders beside it.
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return Release(folder)


def _succeeds(command):
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False
