"""The fleet's adapters. Workers hold the list, so it outlives a gateway, and gateways share it.

Each entry has the time of its change, and the latest for a name stands. A gateway takes what it
sees on any worker to all the others, and so also to those that join later.
"""

import asyncio
import logging
import time

from splitserve.errors import NotFoundError, SplitserveError, UnavailableError
from splitserve.gateway.cluster.worker_client import WorkerClient
from splitserve.proto.worker.v1 import worker_pb2 as pb

logger = logging.getLogger(__name__)
_SPREAD_SECONDS, _RETRY_SECONDS = 0.2, 10.0
_MAX_UNLOADED = 1024


class LoraRegistry:
    def __init__(self, links: dict[str, WorkerClient]) -> None:
        self._links = links
        self._changed: dict[str, pb.Adapter] = {}  # through the API. Unloaded ones have no path.
        self._given: dict[str, pb.Adapter] = {}  # by --lora-paths
        self._sending: dict[str, asyncio.Task[None]] = {}  # by worker

    def current(self) -> dict[str, pb.Adapter]:
        self._merge()
        return {name: own for name, own in (self._given | self._changed).items() if own.path}

    async def load(self, name: str, path: str) -> dict[str, str]:
        """One worker checks it first. Returns the problems of any others, by address."""
        first = next((link for link in self._up() if link.role == "decode"), None)
        if not first:
            raise UnavailableError("no decode worker is ready")
        entry = pb.Adapter(name=name, path=path, stamp=self._next_stamp(name))
        return await self._announce(await first.set_adapter(entry))

    async def unload(self, name: str) -> dict[str, str]:
        if name not in self.current():
            raise NotFoundError(f"no adapter is named {name!r:.200}", "lora_name")
        return await self._announce(pb.Adapter(name=name, stamp=self._next_stamp(name)))

    async def spread_forever(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                await asyncio.sleep(_SPREAD_SECONDS)
                self._merge()
                self._sending = {at: task for at, task in self._sending.items() if not task.done()}
                for link in self._up() if self._changed else ():
                    if link.address not in self._sending and (due := self._lacking(link)):
                        self._sending[link.address] = tasks.create_task(self._catch_up(link, due))

    def _up(self) -> list[WorkerClient]:
        return [link for link in self._links.values() if link.info]

    def _merge(self) -> None:
        seen = [entry for link in self._up() for entry in link.named_adapters.values()]
        for entry in (each for each in seen if not each.at_start):
            if entry.stamp > self._changed.get(entry.name, pb.Adapter()).stamp:
                self._changed[entry.name] = entry
        for name in [n for n, own in self._changed.items() if not own.path][:-_MAX_UNLOADED]:
            del self._changed[name]
        # In a rolling update the newest worker's flags count. While all restart, the last seen do.
        if decoders := [link for link in self._up() if link.role == "decode"]:
            given = (e for link in decoders for e in link.named_adapters.values() if e.at_start)
            self._given = {entry.name: entry for entry in sorted(given, key=lambda e: e.stamp)}

    def _next_stamp(self, name: str) -> float:
        self._merge()
        return max(time.time(), self._changed.get(name, pb.Adapter()).stamp + 0.001)

    def _lacking(self, link: WorkerClient) -> list[pb.Adapter]:
        def is_behind(entry: pb.Adapter) -> bool:
            if not (its := link.named_adapters.get(entry.name)):
                return bool(entry.path)
            return its.at_start or its.stamp < entry.stamp or bool(its.problem)

        # Unloading first makes room for what is to be loaded.
        return sorted(filter(is_behind, self._changed.values()), key=lambda entry: entry.path)

    async def _announce(self, entry: pb.Adapter) -> dict[str, str]:
        links = self._up()
        problems = await asyncio.gather(*(self._send(link, entry) for link in links))
        self._changed[entry.name] = max(
            entry, self._changed.get(entry.name, entry), key=lambda e: e.stamp
        )
        logger.info("%s the adapter %s", "loaded" if entry.path else "unloaded", entry.name)
        return {link.address: own for link, own in zip(links, problems, strict=True) if own}

    async def _catch_up(self, link: WorkerClient, entries: list[pb.Adapter]) -> None:
        if any([await self._send(link, entry) for entry in entries]):
            await asyncio.sleep(_RETRY_SECONDS)

    async def _send(self, link: WorkerClient, entry: pb.Adapter) -> str:
        try:
            return (await link.set_adapter(entry)).problem
        except SplitserveError as error:
            return str(error)
