"""Runs the release on each case that has no pin yet, and adds what it stores to recorded.json.

Run it as `python -m tests.release.pins.record`, on an x86-64 machine with FMA.
"""

import json
import tempfile
from pathlib import Path

from tests.release.pins.cases import CASES
from tests.release.pins.store import RECORDED, read_store, store_with_server
from tests.support.release import export_release


def record_missing_cases(scratch):
    release = export_release(scratch / "release")
    pins = json.loads(RECORDED.read_text())
    for name, case in CASES.items():
        if name in pins:
            continue
        folder = scratch / name
        store_with_server(case, folder, command=release.command, env=release.environment)
        pins[name] = read_store(folder / "pages")
        RECORDED.write_text(json.dumps(pins, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record_missing_cases(Path(scratch))
