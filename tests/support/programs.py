"""Programs that some tests need and pip cannot install."""

import os
import shutil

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


def require(*programs):
    """Skip the calling test if one of the programs is not on PATH. In CI, fail it instead.

    Call this from a test or a fixture.
    """
    __tracebackhide__ = True
    missing = [program for program in programs if not shutil.which(program)]
    if not missing:
        return
    packages = " ".join(PACKAGES[program] for program in missing)
    reason = f"not on PATH: {', '.join(missing)}. Install from conda-forge: {packages}"
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
