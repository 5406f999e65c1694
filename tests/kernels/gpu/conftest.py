import numpy as np
import pytest


@pytest.fixture
def ordered_products(monkeypatch):
    """The interpreter multiplies with BLAS, which on some processors rounds by a row's place."""
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: np.einsum("ij,jk", a, b, dtype=dtype))
