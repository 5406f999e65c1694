"""Unpacks Debian's Chromium into a folder. It needs no root, and changes nothing in the system."""

import shlex
import shutil
import subprocess

from tests.support.programs import BROWSER, BROWSER_PACKAGES

LAUNCHER = """#!/bin/sh
root={root}
export LD_LIBRARY_PATH={libraries}
export FONTCONFIG_FILE="$root/fonts.conf"
exec "$root/usr/lib/chromium/chromium" "$@"
"""
FONTS = """<fontconfig>
  <dir prefix="relative">usr/share/fonts</dir>
  <cachedir prefix="xdg">fontconfig</cachedir>
</fontconfig>
"""


def fetch_browser(folder):
    """Fetch Chromium and the libraries that the system lacks, and put a launcher in `bin`."""
    print(f"Fetching {BROWSER} from Debian into {folder}", flush=True)
    root = folder / BROWSER
    shutil.rmtree(root, ignore_errors=True)
    try:
        for archive in download(root / "apt"):
            subprocess.run(["dpkg-deb", "--extract", archive, root], check=True)
    except (OSError, subprocess.CalledProcessError):
        shutil.rmtree(root, ignore_errors=True)
        print(f"Could not fetch {BROWSER}. Going on without it.", flush=True)
        return
    shutil.rmtree(root / "apt")
    libraries = sorted({str(path.parent) for path in root.rglob("lib*.so*")})
    (root / "fonts.conf").write_text(FONTS)
    launcher = root / "launcher"
    launcher.write_text(
        LAUNCHER.format(root=shlex.quote(str(root)), libraries=shlex.quote(":".join(libraries)))
    )
    launcher.chmod(0o755)
    launcher.replace(folder / "bin" / BROWSER)


def download(state):
    """Download the packages with an apt whose state is in this folder, and return their files."""
    for name in ("lists", "archives"):
        (state / name / "partial").mkdir(parents=True)
    apt = ["apt-get", "-qq", "-o", f"Dir::State::Lists={state}/lists", "-o", f"Dir::Cache={state}"]
    apt += ["-o", "Debug::NoLocking=1"]
    subprocess.run([*apt, "update"], check=True)
    install = "install", "--download-only", "--reinstall", "--no-install-recommends"
    subprocess.run([*apt, *install, *BROWSER_PACKAGES], check=True)
    return (state / "archives").glob("*.deb")
