"""Keeps a replaced or unloaded LoRA adapter on the workers while this gateway's requests use it.

A worker frees an adapter soon after it has lost its name, unless some gateway keeps asking for it.
So a request can always move to another worker, and a gateway that dies leaves nothing behind.
"""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from splitserve.errors import NotFoundError
from splitserve.gateway.cluster.lora_registry import LoraRegistry
from splitserve.gateway.cluster.worker_client import WorkerClient

_RENEW_SECONDS = 1.0  # well within the time for which a worker keeps an adapter


class LoraRetention:
    """The adapters that this gateway's running requests began with."""

    def __init__(self, registry: LoraRegistry, workers: dict[str, WorkerClient]) -> None:
        self._registry = registry
        self._workers = workers  # The fleet keeps this up to date.
        self._num_requests: Counter[str] = Counter()  # by the adapter's digest

    @contextmanager
    def retaining(self, digest: str) -> Iterator[None]:
        """Keep an adapter on the workers while the block runs. "" is the base model."""
        self._num_requests[digest] += 1
        try:
            yield
        finally:
            self._num_requests[digest] -= 1
            if not self._num_requests[digest]:
                del self._num_requests[digest]

    def check_available(self, digest: str) -> None:
        """Raise `NotFoundError` if every live decode worker lacks an adapter and cannot load it."""
        problems = [
            "" if worker.has_adapter(digest) else worker.retain_problems.get(digest, "")
            for worker in self._workers.values()
            if worker.info and worker.role == "decode"
        ]
        if problems and all(problems):
            message = "the request's adapter has been unloaded, and no worker can load it again"
            raise NotFoundError(f"{message}: {problems[0]}", "model")

    async def renew_forever(self) -> None:
        """Keep asking every worker for the adapters that are in use but have no name."""
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            named = {entry.digest for entry in self._registry.current().values()}
            unnamed = self._num_requests.keys() - named - {""}
            paths = {digest: self._registry.paths.get(digest, "") for digest in unnamed}
            await asyncio.gather(*(worker.retain(paths) for worker in self._workers.values()))
