"""The workers behind a gateway, and which of them can be used."""

import asyncio
import itertools
import logging
from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple

from splitserve.config import GatewayConfig
from splitserve.errors import UnavailableError
from splitserve.gateway.cluster.discovery import Name
from splitserve.gateway.cluster.lora_registry import LoraRegistry
from splitserve.gateway.cluster.router import Router
from splitserve.gateway.cluster.worker_client import Terms, WorkerClient
from splitserve.pretrained import fingerprint
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.rpc.security import Cluster

logger = logging.getLogger(__name__)
_RESOLVE_SECONDS = 2.0
_MAX_PROGRAMS = 1 << 16  # The retention of one that is forgotten ends with its time.


class Size(NamedTuple):
    """Of the decode workers together. While all are restarting, it stays what it was."""

    max_length: int = 0
    running_requests: int = 0
    pool_tokens: int = 0


class Fleet:
    def __init__(self, config: GatewayConfig, identity: Mapping[str, str]) -> None:
        given = {"prefill": config.prefill_workers, "decode": config.decode_workers}
        self._names = [Name(role, each) for role, own in given.items() for each in own]
        self.router = Router()
        self._terms = Terms(
            identity, Cluster(config), self.router, config.worker_timeout, self._measure
        )
        self.links: dict[str, WorkerClient] = {}
        self.adapters = LoraRegistry(self.links)
        self._watching: dict[str, asyncio.Task[None]] = {}
        self._reported: set[frozenset[str]] = set()
        self._programs: OrderedDict[str, set[str]] = OrderedDict()  # with their workers
        self.size = Size()
        self.stopped = False

    @property
    def ready(self) -> bool:
        return bool(self.usable("decode"))

    @property
    def max_length(self) -> int:
        if not self.size.max_length:
            raise UnavailableError("no decode worker is ready")
        return self.size.max_length

    def infos(self) -> dict[str, pb.InfoResponse]:
        return {address: link.info for address, link in self.links.items() if link.info}

    def usable(
        self, role: str, length: int = 1, numerics: str = "", adapter: str = ""
    ) -> list[WorkerClient]:
        """The workers of a role that take new work, and can hold this many tokens."""
        return [
            link
            for link in self.links.values()
            if link.role == role and link.max_length >= length and link.serves(adapter)
            if numerics in ("", link.numerics, link.exact_numerics)
        ]

    async def refresh(self) -> None:
        """A worker that does not answer, or is lost meanwhile, keeps the figures that it has."""
        await asyncio.gather(
            *(link.refresh() for link in self.links.values()), return_exceptions=True
        )

    async def flush(self) -> int:
        return sum(await asyncio.gather(*(self.links[each].flush() for each in self.infos())))

    def note_program(self, program: str, address: str) -> None:
        self._programs.setdefault(program, set()).add(address)
        self._programs.move_to_end(program)
        if len(self._programs) > _MAX_PROGRAMS:
            self._programs.popitem(last=False)

    def release(self, program: str) -> None:
        for address in self._programs.pop(program, ()):
            if (link := self.links.get(address)) and link.info:
                link.session.release(program)

    async def watch(self) -> None:
        """Follow the names, and the workers behind them, until cancelled."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.adapters.spread_forever())
                for name in self._names:
                    tasks.create_task(self._follow(name, tasks))
                while True:
                    await asyncio.sleep(_RESOLVE_SECONDS)
                    self.report_mismatches()
        finally:
            self.stopped = True

    async def settle(self, *, wait_for_all: bool) -> None:
        """Until each worker has been tried once, or even until each name has one that is up."""
        for name in self._names:
            await name.tried.wait()
        for link in list(self.links.values()):
            await link.tried.wait()
        while wait_for_all and not all(
            name.addresses & self.infos().keys() for name in self._names
        ):
            await asyncio.sleep(0.1)
        self.report_mismatches()

    def report_mismatches(self) -> None:
        """Workers that differ are never paired. Say so once for each kind of pair."""
        kinds = {
            link.numerics: (link.address, link.info) for link in self.links.values() if link.info
        }
        for pair in itertools.combinations(kinds, 2):
            if frozenset(pair) not in self._reported:
                self._reported.add(frozenset(pair))
                (one, its), (other, others) = (kinds[each] for each in pair)
                mismatch = fingerprint.difference(its.fingerprint, others.fingerprint)
                logger.warning(
                    "the workers at %s and %s cannot be paired: %s", one, other, mismatch
                )

    def _measure(self) -> None:
        if infos := [link.info for link in self.usable("decode") if link.info]:
            self.size = Size(
                max(info.max_length_tokens for info in infos),
                sum(info.max_running_requests for info in infos),
                sum(info.pages.total * info.page_size_tokens for info in infos),
            )

    async def _follow(self, name: Name, tasks: asyncio.TaskGroup) -> None:
        while True:
            await name.resolve()
            self._match_links_to_names(tasks)
            name.tried.set()
            await asyncio.sleep(_RESOLVE_SECONDS)

    def _match_links_to_names(self, tasks: asyncio.TaskGroup) -> None:
        roles = {address: name.role for name in self._names for address in name.addresses}
        for address, link in list(self.links.items()):
            # A worker that is being replaced leaves DNS before it has drained.
            if roles.get(address) != link.role and not link.info:
                del self.links[address]
                self._watching.pop(address).cancel()
                link.tried.set()
        for address in roles.keys() - self.links.keys():
            link = self.links[address] = WorkerClient(roles[address], address, self._terms)
            self._watching[address] = tasks.create_task(link.watch())
