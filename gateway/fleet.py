"""The workers behind a gateway, and which of them can be used."""

import asyncio
import logging
from collections.abc import Mapping

from splitserve import fingerprint
from splitserve.config import GatewayConfig
from splitserve.errors import UnavailableError
from splitserve.gateway.discovery import Name
from splitserve.gateway.link import Terms, WorkerLink
from splitserve.gateway.router import Router
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.security import Cluster

logger = logging.getLogger(__name__)
_RESOLVE_SECONDS = 2.0


class Fleet:
    def __init__(self, config: GatewayConfig, identity: Mapping[str, str]) -> None:
        given = {"prefill": config.prefill_workers, "decode": config.decode_workers}
        self._names = [Name(role, each) for role, own in given.items() for each in own]
        self.router = Router()
        self._terms = Terms(identity, Cluster(config), self.router, config.worker_timeout)
        self.links: dict[str, WorkerLink] = {}
        self._watching: dict[str, asyncio.Task[None]] = {}
        self._resolved = asyncio.Event()
        self._reported: set[tuple[str, str]] = set()
        self._max_length = 0
        self.stopped = False

    @property
    def ready(self) -> bool:
        return bool(self.usable("decode"))

    @property
    def max_length(self) -> int:
        """What some decode worker can serve. While all are restarting, what they could."""
        self._max_length = max(
            (link.room for link in self.usable("decode")), default=self._max_length
        )
        if not self._max_length:
            raise UnavailableError("no decode worker is ready")
        return self._max_length

    def infos(self) -> dict[str, pb.InfoResponse]:
        return {address: link.info for address, link in self.links.items() if link.info}

    def usable(self, role: str, length: int = 1, numerics: str = "") -> list[WorkerLink]:
        """The workers of a role that take new work, and can hold this many tokens."""
        return [
            link
            for link in self.links.values()
            if link.role == role and link.room >= length and numerics in ("", link.numerics)
        ]

    async def refresh(self) -> None:
        """A worker that does not answer, or is lost meanwhile, keeps the figures that it has."""
        await asyncio.gather(
            *(link.refresh() for link in self.links.values()), return_exceptions=True
        )

    async def watch(self) -> None:
        """Follow the names, and the workers behind them, until cancelled."""
        try:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    await asyncio.gather(*(name.resolve() for name in self._names))
                    self._follow_names(tasks)
                    self._resolved.set()
                    await asyncio.sleep(_RESOLVE_SECONDS)
                    self.report_mismatches()
        finally:
            self.stopped = True

    async def settle(self, *, wait_for_all: bool) -> None:
        """Until each worker has been tried once, or even until each name has one that is up."""
        await self._resolved.wait()
        for link in list(self.links.values()):
            await link.tried.wait()
        while wait_for_all and not all(
            name.addresses & self.infos().keys() for name in self._names
        ):
            await asyncio.sleep(0.1)
        self.report_mismatches()

    def report_mismatches(self) -> None:
        """Workers that differ are never paired. Say so once for each kind of pair."""
        roles = "prefill", "decode"
        sources, decoders = ({link.numerics: link for link in self.usable(role)} for role in roles)
        for source in sources.values():
            for decoder in decoders.values():
                pair = source.numerics, decoder.numerics
                if (
                    source.info
                    and decoder.info
                    and pair[0] != pair[1]
                    and pair not in self._reported
                ):
                    self._reported.add(pair)
                    mismatch = fingerprint.difference(
                        source.info.fingerprint, decoder.info.fingerprint
                    )
                    message = "the workers at %s and %s cannot be paired: %s"
                    logger.warning(message, source.address, decoder.address, mismatch)

    def _follow_names(self, tasks: asyncio.TaskGroup) -> None:
        named = {address: name.role for name in self._names for address in name.addresses}
        for address in named.keys() - self.links.keys():
            link = self.links[address] = WorkerLink(named[address], address, self._terms)
            self._watching[address] = tasks.create_task(link.watch())
        # A worker that is being replaced leaves DNS before it has drained.
        for address in self.links.keys() - named.keys() - self.infos().keys():
            del self.links[address]
            self._watching.pop(address).cancel()
