"""Keeps the same LoRA adapters loaded on all of a fleet's workers.

The list of adapters is kept on the workers, so it outlives a gateway, and several gateways share
it. Each entry records one load or unload, with its time (`stamp`), and for each adapter name the
latest entry wins. An entry with no path records an unload. A gateway copies what it sees on any
worker to all the others, and so also to workers that join later.
"""

import asyncio
import logging
import time

from splitserve.errors import NotFoundError, SplitserveError, UnavailableError
from splitserve.gateway.cluster.worker_client import WorkerClient
from splitserve.proto.worker.v1 import worker_pb2 as pb

logger = logging.getLogger(__name__)
_SYNC_SECONDS = 0.2
_RETRY_SECONDS = 10.0  # after a worker has failed to load an adapter
_MIN_STAMP_STEP_SECONDS = 0.001
_MAX_UNLOADED_ENTRIES = 1024
_MAX_PATHS = 4096


class LoraRegistry:
    """One gateway's view of the fleet's adapters, and the way to load or unload one."""

    def __init__(self, workers: dict[str, WorkerClient]) -> None:
        self._workers = workers  # The fleet keeps this up to date.
        self._from_flags: dict[str, pb.Adapter] = {}  # by name, from the workers' --lora-paths
        self._from_api: dict[str, pb.Adapter] = {}  # by name. These override those from flags.
        # Where each adapter was last loaded from, by digest, even after it has lost its name.
        self.paths: dict[str, str] = {}

    def current(self) -> dict[str, pb.Adapter]:
        """Return the loaded adapters, by name."""
        self._merge_reports()
        entries = self._from_flags | self._from_api
        return {name: entry for name, entry in entries.items() if entry.path}

    async def load(self, name: str, path: str) -> dict[str, str]:
        """Load an adapter on every worker. Return any workers' error messages, by address.

        One decode worker tries first. If it fails, its error is raised and no other is asked.
        """
        decode_workers = self._live_decode_workers()
        if not decode_workers:
            raise UnavailableError("no decode worker is ready")
        entry = pb.Adapter(name=name, path=path, stamp=self._next_stamp(name))
        entry_with_digest = await decode_workers[0].set_adapter(entry)
        return await self._broadcast(entry_with_digest)

    async def unload(self, name: str) -> dict[str, str]:
        """Unload an adapter from every worker. Return any workers' error messages, by address."""
        if name not in self.current():
            raise NotFoundError(f"no adapter is named {name!r:.200}", "lora_name")
        return await self._broadcast(pb.Adapter(name=name, stamp=self._next_stamp(name)))

    async def sync_forever(self) -> None:
        """Keep sending each worker the loads and unloads that it has missed, until cancelled."""
        syncs: dict[str, asyncio.Task[None]] = {}  # those in progress, by the worker's address
        async with asyncio.TaskGroup() as tasks:
            while True:
                await asyncio.sleep(_SYNC_SECONDS)
                self._merge_reports()
                syncs = {address: task for address, task in syncs.items() if not task.done()}
                if not self._from_api:
                    continue
                for worker in self._live_workers():
                    if worker.address in syncs:
                        continue
                    if entries := self._missing_entries(worker):
                        syncs[worker.address] = tasks.create_task(_catch_up(worker, entries))

    def _live_workers(self) -> list[WorkerClient]:
        return [worker for worker in self._workers.values() if worker.info]

    def _live_decode_workers(self) -> list[WorkerClient]:
        return [worker for worker in self._live_workers() if worker.role == "decode"]

    def _merge_reports(self) -> None:
        """Update `_from_api` and `_from_flags` from the adapter entries that workers report."""
        for entry in _reported_entries(self._live_workers()):
            if not entry.at_start and entry.stamp > self._latest_stamp(entry.name):
                self._from_api[entry.name] = entry
        unloaded = [name for name, entry in self._from_api.items() if not entry.path]
        for name in unloaded[:-_MAX_UNLOADED_ENTRIES]:
            del self._from_api[name]
        # If workers' --lora-paths disagree, as in a rolling update, the newest worker wins. While
        # no decode worker is up, the last list that was seen stays.
        if decode_workers := self._live_decode_workers():
            entries = [entry for entry in _reported_entries(decode_workers) if entry.at_start]
            entries.sort(key=lambda entry: entry.stamp)
            self._from_flags = {entry.name: entry for entry in entries}
        self._remember_paths()

    def _remember_paths(self) -> None:
        """Put the loaded adapters last in `paths`. If it has too many, drop the oldest."""
        for entry in (self._from_flags | self._from_api).values():
            if entry.path:
                self.paths.pop(entry.digest, None)
                self.paths[entry.digest] = entry.path
        while len(self.paths) > _MAX_PATHS:
            del self.paths[next(iter(self.paths))]

    def _latest_stamp(self, name: str) -> float:
        """Return when an adapter was last loaded or unloaded through the API, or 0 if never."""
        entry = self._from_api.get(name)
        return entry.stamp if entry else 0.0

    def _next_stamp(self, name: str) -> float:
        """Return the timestamp for a new load or unload of this adapter.

        It is later than any known one, even if another gateway's clock is ahead of ours.
        """
        self._merge_reports()
        return max(time.time(), self._latest_stamp(name) + _MIN_STAMP_STEP_SECONDS)

    def _missing_entries(self, worker: WorkerClient) -> list[pb.Adapter]:
        """Return the changes that a worker has not applied. Unloads come first, to free memory."""
        reported = worker.adapter_entries
        missing = [
            entry for name, entry in self._from_api.items() if _is_needed(entry, reported.get(name))
        ]
        return sorted(missing, key=lambda entry: entry.path)

    async def _broadcast(self, entry: pb.Adapter) -> dict[str, str]:
        """Send a load or an unload to every live worker. Return any error messages, by address."""
        workers = self._live_workers()
        problems = await asyncio.gather(*(_send(worker, entry) for worker in workers))
        if entry.stamp >= self._latest_stamp(entry.name):  # A later change may have come meanwhile.
            self._from_api[entry.name] = entry
        logger.info("%s the adapter %s", "loaded" if entry.path else "unloaded", entry.name)
        return {
            worker.address: problem
            for worker, problem in zip(workers, problems, strict=True)
            if problem
        }


def _reported_entries(workers: list[WorkerClient]) -> list[pb.Adapter]:
    return [entry for worker in workers for entry in worker.adapter_entries.values()]


def _is_needed(entry: pb.Adapter, reported: pb.Adapter | None) -> bool:
    """Return whether `entry` must be sent to a worker whose entry for that name is `reported`."""
    if reported is None:
        return bool(entry.path)  # There is nothing to unload.
    return reported.at_start or reported.stamp < entry.stamp or bool(reported.problem)


async def _catch_up(worker: WorkerClient, entries: list[pb.Adapter]) -> None:
    """Send a worker the loads and unloads that it has missed.

    If any fails, sleep before returning, so that the worker is not asked again at once.
    """
    problems = [await _send(worker, entry) for entry in entries]
    if any(problems):
        await asyncio.sleep(_RETRY_SECONDS)


async def _send(worker: WorkerClient, entry: pb.Adapter) -> str:
    """Send one load or unload to a worker. Return its error message, or "" if it succeeded."""
    try:
        applied = await worker.set_adapter(entry)
    except SplitserveError as error:
        return str(error)
    return applied.problem
