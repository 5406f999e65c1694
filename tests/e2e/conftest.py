import pytest

from tests.support.servers import Server


@pytest.fixture(scope="session")
def plain(smol):
    """The oracle: one process, no cache or draft, one request at a time, each prompt whole."""
    flags = "--prefill 0 --disable-radix-cache --max-running-requests 1 --chunked-prefill-size 2048"
    with Server(smol, *flags.split(), "--disable-jump-forward") as server:
        yield server


@pytest.fixture(scope="session")
def cramped(smol):
    """Pools of 24 pages that are poisoned when freed, and chunks that end inside pages."""
    flags = "--max-total-tokens 384 --chunked-prefill-size 23 --poison-freed-pages"
    with Server(smol, *flags.split()) as server:
        yield server
