"""The workers behind a gateway, and which of them can be used."""

import asyncio
import logging
from collections.abc import Mapping

from splitserve import fingerprint
from splitserve.config import GatewayConfig
from splitserve.errors import UnavailableError
from splitserve.gateway.link import WorkerLink
from splitserve.proto.worker.v1 import worker_pb2 as pb

logger = logging.getLogger(__name__)
_PROBE_SECONDS = 1.0
_RETRY_SECONDS = 0.2


class Fleet:
    def __init__(self, config: GatewayConfig, identity: Mapping[str, str]) -> None:
        addresses = {"prefill": config.prefill_workers, "decode": config.decode_workers}
        self.links = {
            address: WorkerLink(role, address, identity)
            for role, own in addresses.items()
            for address in own
        }
        self.stopped = False
        self._reported: set[tuple[str, str]] = set()
        self._max_length = 0

    @property
    def ready(self) -> bool:
        return bool(self.up("decode"))

    @property
    def max_length(self) -> int:
        """What some decode worker can serve. While all are restarting, what they could."""
        lengths = (info.max_length_tokens for info in self.up("decode").values())
        self._max_length = max(lengths, default=self._max_length)
        if not self._max_length:
            raise UnavailableError("no decode worker is ready")
        return self._max_length

    async def probe(self) -> None:
        await asyncio.gather(*(link.probe() for link in self.links.values()))

    async def watch(self) -> None:
        """Probe every worker until cancelled."""

        async def watch_one(link: WorkerLink) -> None:
            try:
                while True:
                    await link.probe()
                    await asyncio.sleep(_PROBE_SECONDS if link.info else _RETRY_SECONDS)
            finally:
                self.stopped = True
                await link.close()

        await asyncio.gather(*map(watch_one, self.links.values()))

    async def wait_for_all(self) -> None:
        while not all(link.info for link in self.links.values()):
            await asyncio.sleep(_RETRY_SECONDS)

    def up(self, role: str, length: int = 0) -> dict[str, pb.InfoResponse]:
        """The usable workers of a role that can hold this many tokens, by address."""
        return {
            address: link.info
            for address, link in self.links.items()
            if link.role == role and link.info and link.info.max_length_tokens >= length
        }

    def partners(self, decoder: pb.InfoResponse, length: int) -> dict[str, pb.InfoResponse]:
        """The prefill workers whose pages a decode worker can use."""
        partners = {}
        for address, info in self.up("prefill", length).items():
            if not (mismatch := fingerprint.difference(decoder.fingerprint, info.fingerprint)):
                partners[address] = info
            elif (address, mismatch) not in self._reported:
                self._reported.add((address, mismatch))
                logger.warning("the prefill worker at %s cannot be paired: %s", address, mismatch)
        return partners
