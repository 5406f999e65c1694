import pytest
from hypothesis import settings

from splitserve import checkpoint
from tests.support.checkpoints import SMOL, save_tiny

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def smol():
    return checkpoint.fetch(SMOL, weights=True)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_tiny("llama", tmp_path_factory.mktemp("tiny"))
