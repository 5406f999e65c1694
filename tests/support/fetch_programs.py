"""Fetches the programs that the tests need and PATH lacks, from conda-forge or from Debian.

`make test` runs this as `python -m tests.support.fetch_programs FOLDER`, with FOLDER/bin on PATH.
A program that cannot be fetched is no error here: its tests skip, or in CI fail.
"""

import fcntl
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.fetch_browser import fetch_browser
from tests.support.programs import BROWSER, PACKAGES, missing_from_path

INSTALLERS = "micromamba", "mamba", "conda"


def fetch_missing(folder):
    if not missing_from_path([*PACKAGES, BROWSER]):
        return
    installer = next(filter(shutil.which, INSTALLERS), None)
    (folder / "bin").mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Another run may have fetched some meanwhile.
        for program in missing_from_path(PACKAGES):
            if installer:
                fetch(program, installer, folder)
            else:
                print(f"Cannot fetch {program} without one of {', '.join(INSTALLERS)}.")
        if missing_from_path([BROWSER]):
            fetch_browser(folder)


def fetch(program, installer, folder):
    """Install one program, and link it into `folder / "bin"` once it is whole.

    Each has an environment of its own, so a package that the platform lacks blocks no other.
    """
    print(f"Fetching {program} from conda-forge into {folder}", flush=True)
    environment = folder / program
    link = folder / "bin" / program
    # An interrupted fetch may have left these.
    link.unlink(missing_ok=True)
    shutil.rmtree(environment, ignore_errors=True)

    command = [installer, "create", "--quiet", "--yes", "--prefix", environment]
    command += ["--override-channels", "--channel", "conda-forge", PACKAGES[program]]
    if subprocess.run(command).returncode == 0:
        link.symlink_to(environment / "bin" / program)
    else:
        shutil.rmtree(environment, ignore_errors=True)
        print(f"Could not fetch {program}. Going on without it.", flush=True)


if __name__ == "__main__":
    try:
        fetch_missing(Path(sys.argv[1]).resolve())
    except OSError as error:
        print(f"Cannot fetch the programs that some tests need: {error}")
