"""Fixtures for the tests of the GPU back end."""

import numpy as np
import pytest


@pytest.fixture
def ordered_products(monkeypatch):
    """Make the interpreter's matrix products add in one order for every row.

    It multiplies with BLAS, whose rounding on some processors depends on a row's index.
    """
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: np.einsum("ij,jk", a, b, dtype=dtype))
