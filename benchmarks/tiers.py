"""The first token of a revisited document: from each tier, and by computing it again.

python -m benchmarks.tiers [FLAGS OF serve]

It needs valkey-server. Documents total ten times the pool.
"""

import argparse
import contextlib
import random
import statistics
import tempfile
import time
from collections.abc import Iterator

from splitserve import Client
from splitserve.client.local_server import LocalServer
from tests.support.valkey import valkey

DOCUMENTS, DOCUMENT_TOKENS, QUESTION_TOKENS = 21, 1000, 16
POOL_TOKENS = DOCUMENTS * DOCUMENT_TOKENS // 10


def tokens(seed: object, count: int) -> list[int]:
    return random.Random(repr(seed)).choices(range(1000, 30000), k=count)


def ask(client: Client, document: int, question: str, salt: str | None = None) -> tuple:
    prompt = tokens(document, DOCUMENT_TOKENS) + tokens(question, QUESTION_TOKENS)
    began = time.perf_counter()
    stream = client.stream(prompt, max_tokens=8, seed=1, cache_salt=salt)
    chunks = [next(stream)]
    seconds = time.perf_counter() - began
    chunks += stream
    return seconds, [each.tokens for each in chunks], chunks[-1].finish.trace


def compare(label: str, client: Client, documents: list[int], tier: str) -> None:
    """Each is asked something new, and then the same under a new salt, which computes it all."""
    loaded = [ask(client, document, label) for document in documents]
    computed = [ask(client, document, label, salt=label) for document in documents]
    for (_, answer, trace), (_, expected, cold) in zip(loaded, computed, strict=True):
        assert sum(answer, ()) == sum(expected, ()) and not cold.cached
        assert getattr(trace, f"cached_{tier}") > 0.95 * DOCUMENT_TOKENS, trace
    warm, cold = (statistics.median(each[0] for each in own) * 1e3 for own in (loaded, computed))
    print(f"| {label} | {warm:.0f} ms | {cold:.0f} ms | {cold / warm:.0f}x |", flush=True)


@contextlib.contextmanager
def serving(store: str, flags: list[str]) -> Iterator[Client]:
    own = "--enable-hierarchical-cache", "--hicache-ratio=4", f"--hicache-storage={store}"
    server = LocalServer([*own, f"--max-total-tokens={POOL_TOKENS}", *flags])
    try:
        with Client(server.grpc_address, api_key=server.api_key) as client:
            ask(client, -1, "warm-up", salt=str(time.time()))
            yield client
    finally:
        server.stop()


def read_all(client: Client) -> None:
    for document in range(DOCUMENTS):
        ask(client, document, "first")


def main() -> None:
    _, flags = argparse.ArgumentParser(description=__doc__).parse_known_args()
    print("| From | First token | Computed again | Ratio |")
    with tempfile.TemporaryDirectory() as folder:
        with serving(folder, flags) as client:
            read_all(client)
            compare("Host memory", client, [14, 15, 16, 17, 18], "host")
            compare("A folder", client, [0, 1, 2, 3, 4], "storage")
        with serving(folder, flags) as client:
            compare("A folder, after a restart", client, [5, 6, 7, 8, 9], "storage")
        with valkey(folder) as store, serving(store.url, flags) as client:
            read_all(client)
            with serving(store.url, flags) as other:
                compare("Valkey, on another worker", other, [0, 1, 2, 3, 4], "storage")


if __name__ == "__main__":
    main()
