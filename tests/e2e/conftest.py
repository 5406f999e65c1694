"""The servers that end-to-end tests share, besides `split`."""

import pytest

from tests.support.servers import Server


@pytest.fixture(scope="session")
def plain(smol):
    """A server with every optimisation off, whose answers the others must match.

    It has one worker, no cache and no drafts. It runs one request at a time, each prompt whole.
    """
    flags = "--prefill 0 --disable-radix-cache --max-running-requests 1 --chunked-prefill-size 2048"
    with Server(smol, *flags.split(), "--disable-jump-forward") as server:
        yield server


@pytest.fixture(scope="session")
def cramped(smol):
    """A split server with pools of only 24 pages, and chunks that end inside pages.

    Freed pages are poisoned, so that reading one changes the answer.
    """
    flags = "--max-total-tokens 384 --chunked-prefill-size 23 --poison-freed-pages"
    with Server(smol, *flags.split()) as server:
        yield server
