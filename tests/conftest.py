import os

import pytest
import torch
from hypothesis import settings

from splitserve import checkpoint
from tests.support.checkpoints import SMOL, save_tiny

if not torch.cuda.is_available():
    # Triton reads this when it is imported, which transformers may do before tests/gpu does.
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One process has the servers that are shared. Otherwise a file stays together, in order."""
    sharing = {item.path for item in items if {"split", "plain"} & {*item.fixturenames}}
    for item in items:
        item.add_marker(
            pytest.mark.xdist_group("servers" if item.path in sharing else item.path.name)
        )


@pytest.fixture(scope="session")
def smol():
    return checkpoint.fetch(SMOL, weights=True)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_tiny("llama", tmp_path_factory.mktemp("tiny"))
