"""Measure the time to first token for a document in each cache tier, and for computing it again.

    python -m benchmarks.tiers [FLAGS OF serve]

It needs valkey-server. The documents add up to ten times the pool, so that most of them are evicted
to host memory or to storage before they are revisited.
"""

import argparse
import contextlib
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import NamedTuple

from splitserve import Client
from splitserve.client.local_server import LocalServer
from splitserve.request import Trace
from tests.support.valkey import valkey

NUM_DOCUMENTS = 21
DOCUMENT_TOKENS = 1000
QUESTION_TOKENS = 16
POOL_TOKENS = NUM_DOCUMENTS * DOCUMENT_TOKENS // 10


class Measurement(NamedTuple):
    """The outcome of one request."""

    first_token_seconds: float
    tokens: list[object]
    trace: Trace


def random_tokens(seed: object, num_tokens: int) -> list[int]:
    """Return token ids that depend on the seed alone."""
    return random.Random(repr(seed)).choices(range(1000, 30000), k=num_tokens)


def measure(client: Client, document: int, question: str, salt: str | None = None) -> Measurement:
    """Send a document followed by a question. Both are only seeds for random tokens."""
    prompt = random_tokens(document, DOCUMENT_TOKENS) + random_tokens(question, QUESTION_TOKENS)
    began = time.perf_counter()
    stream = client.stream(prompt, max_tokens=8, seed=1, cache_salt=salt)
    chunks = [next(stream)]
    seconds = time.perf_counter() - began
    chunks += stream
    tokens = [token for chunk in chunks for token in chunk.tokens]
    return Measurement(first_token_seconds=seconds, tokens=tokens, trace=chunks[-1].finish.trace)


def median_ms(measurements: list[Measurement]) -> float:
    """Return the median time to first token."""
    return statistics.median(measurement.first_token_seconds for measurement in measurements) * 1e3


def compare(label: str, client: Client, documents: list[int], tier: str) -> None:
    """Print one row of the table, for documents that must be in `tier`.

    Each gets a new question, and then the same one under a new salt, which computes everything.
    """
    loaded = [measure(client, document, question=label) for document in documents]
    computed = [measure(client, document, question=label, salt=label) for document in documents]
    for warm, cold in zip(loaded, computed, strict=True):
        assert warm.tokens == cold.tokens
        assert not cold.trace.cached
        assert getattr(warm.trace, f"cached_{tier}") > 0.95 * DOCUMENT_TOKENS, warm.trace
    warm_ms = median_ms(loaded)
    cold_ms = median_ms(computed)
    ratio = cold_ms / warm_ms
    print(f"| {label} | {warm_ms:.0f} ms | {cold_ms:.0f} ms | {ratio:.0f}x |", flush=True)


@contextlib.contextmanager
def serving(storage: str, extra_flags: list[str]) -> Iterator[Client]:
    """Start a server with both tiers, warm it up, and yield a client for it."""
    flags = [
        "--enable-hierarchical-cache",
        "--hicache-ratio=4",
        f"--hicache-storage={storage}",
        f"--max-total-tokens={POOL_TOKENS}",
    ]
    server = LocalServer([*flags, *extra_flags])
    try:
        with Client(server.grpc_address, api_key=server.api_key) as client:
            measure(client, document=-1, question="warm-up", salt=str(time.time()))
            yield client
    finally:
        server.stop()


def send_all_documents(client: Client) -> None:
    """Fill the caches. The earliest documents end up only in storage."""
    for document in range(NUM_DOCUMENTS):
        measure(client, document, question="first")


def main() -> None:
    """Print the table."""
    _, flags = argparse.ArgumentParser(description=__doc__).parse_known_args()
    print("| From | First token | Computed again | Ratio |")
    with tempfile.TemporaryDirectory() as folder:
        with serving(folder, flags) as client:
            send_all_documents(client)
            compare("Host memory", client, [14, 15, 16, 17, 18], tier="host")
            compare("A folder", client, [0, 1, 2, 3, 4], tier="storage")
        with serving(folder, flags) as client:
            compare("A folder, after a restart", client, [5, 6, 7, 8, 9], tier="storage")
        with valkey(folder) as store, serving(store.url, flags) as client:
            send_all_documents(client)
            with serving(store.url, flags) as other_client:
                compare("Valkey, on another worker", other_client, [0, 1, 2, 3, 4], tier="storage")


if __name__ == "__main__":
    main()
