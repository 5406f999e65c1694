"""Fixtures for the tests of the GPU back end."""

import os

import numpy as np
import pytest
import torch


def pytest_runtest_logfinish():
    """End this process if a test has broken its GPU, which would make every later test fail.

    The test has been reported by now, and xdist starts another process for the rest.
    """
    if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


@pytest.fixture
def ordered_products(monkeypatch):
    """Make the interpreter's matrix products add in one order for every row.

    It multiplies with BLAS, whose rounding on some processors depends on a row's index.
    """
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: np.einsum("ij,jk", a, b, dtype=dtype))
