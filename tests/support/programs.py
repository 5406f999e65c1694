"""Programs that some tests need and pip cannot install."""

import os
import shutil
from collections import Counter

import pytest

# The conda-forge package that has each program.
PACKAGES = {
    "buf": "buf",
    "etcd": "etcd",
    "grpcurl": "grpcurl",
    "helm": "kubernetes-helm",
    "kube-apiserver": "kubernetes-server",
    "valkey-server": "valkey-server",
}
# conda-forge has no Chromium, so it comes from Debian, with a font.
BROWSER = "chromium"
BROWSER_PACKAGES = "chromium", "fonts-dejavu-core"
_REASON_START = "not on PATH: "


def missing_from_path(programs):
    return [program for program in programs if not shutil.which(program)]


def require(*programs):
    """Skip the calling test if one of the programs is not on PATH. In CI, fail it instead.

    Call this from a test or a fixture.
    """
    __tracebackhide__ = True
    missing = missing_from_path(programs)
    if not missing:
        return
    reason = f"{_REASON_START}{', '.join(missing)}."
    if packages := " ".join(PACKAGES[program] for program in missing if program != BROWSER):
        reason += f" Install from conda-forge: {packages}"
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def report_missing(terminal):
    """Tell pytest's terminal how many tests `require` has skipped, and what to install."""
    reports = terminal.stats.get("skipped", ())
    reasons = (report.longrepr[2].removeprefix("Skipped: ") for report in reports)
    counts = Counter(reason for reason in reasons if reason.startswith(_REASON_START))
    if not counts:
        return
    terminal.section("tests skipped for want of a program", yellow=True)
    for reason, count in sorted(counts.items()):
        terminal.line(f"{count} skipped, {reason}")
    terminal.line("`make test` fetches these itself if micromamba, mamba or conda is on PATH.")
    terminal.line("It fetches chromium only on Debian.")
