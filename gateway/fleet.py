"""The workers behind a gateway: which are up, where a request goes, and what if one is lost."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import ExitStack, aclosing
from dataclasses import replace

from splitserve.config import GatewayConfig
from splitserve.errors import UnavailableError
from splitserve.gateway.link import WorkerLink, WorkerLostError
from splitserve.gateway.router import Router
from splitserve.naming import page_names
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.request import Request, Token

_PROBE_SECONDS = 1.0
_RETRY_SECONDS = 0.1
_RESTART_WAIT_SECONDS = 60.0
# A request that kills its worker must not go on to kill them all.
_ATTEMPTS = 3
_SOURCES = 2


class Fleet:
    def __init__(self, config: GatewayConfig, identity: Mapping[str, str]) -> None:
        addresses = {"prefill": config.prefill_workers, "decode": config.decode_workers}
        self.links = {
            address: WorkerLink(role, address, identity)
            for role, own in addresses.items()
            for address in own
        }
        self._router = Router()
        self._max_length = 0

    @property
    def ready(self) -> bool:
        return bool(self._up("decode"))

    @property
    def max_length(self) -> int:
        """What some decode worker can serve. While all are restarting, what they could."""
        lengths = (info.max_length_tokens for info in self._up("decode").values())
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
                    await asyncio.sleep(_PROBE_SECONDS if link.info else 2 * _RETRY_SECONDS)
            finally:
                await link.close()

        await asyncio.gather(*map(watch_one, self.links.values()))

    async def wait_for_all(self) -> None:
        while not all(link.info for link in self.links.values()):
            await asyncio.sleep(_RETRY_SECONDS)

    async def generate(self, request: Request) -> AsyncGenerator[list[Token]]:
        """A request is a value, so after a lost worker it is submitted again with its output."""
        output = list(request.output)
        for _ in range(_ATTEMPTS):
            try:
                async with aclosing(
                    self._attempt(replace(request, output=tuple(output)))
                ) as stream:
                    async for tokens in stream:
                        output += [token.id for token in tokens]
                        yield tokens
            except WorkerLostError:
                continue
            return
        raise UnavailableError(f"{_ATTEMPTS} decode workers were lost while serving this request")

    async def _attempt(self, request: Request) -> AsyncGenerator[list[Token]]:
        length = len(request.prompt) + (request.params.max_tokens if request.params else 0)
        decoders = await self._await_decoders(length)
        prefillers = self._up("prefill", len(request.prompt) - 1)
        page_size = next(iter(decoders.values())).page_size_tokens
        names = page_names(request.namespace, request.prompt, page_size)
        decoder = self._router.rank(list(decoders), names)[0]
        sources = self._router.rank(list(prefillers), names)[:_SOURCES]
        with (
            self._router.dispatch(decoder, names, decoders[decoder].pages.total),
            ExitStack() as prefill,
        ):
            for source in sources[:1]:
                capacity = prefillers[source].pages.total
                prefill.enter_context(self._router.dispatch(source, names, capacity))
            async with aclosing(self.links[decoder].generate(request, sources)) as stream:
                async for tokens in stream:
                    prefill.close()  # The first token shows that its work is done.
                    yield tokens

    async def _await_decoders(self, length: int) -> dict[str, pb.InfoResponse]:
        for _ in range(round(_RESTART_WAIT_SECONDS / _RETRY_SECONDS)):
            if decoders := self._up("decode", length):
                return decoders
            await asyncio.sleep(_RETRY_SECONDS)
        raise UnavailableError(f"no decode worker came back within {_RESTART_WAIT_SECONDS:g} s")

    def _up(self, role: str, length: int = 0) -> dict[str, pb.InfoResponse]:
        return {
            address: link.info
            for address, link in self.links.items()
            if link.role == role and link.info and link.info.max_length_tokens >= length
        }
