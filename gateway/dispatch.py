"""Runs a request on the fleet, and resumes it elsewhere when its decode worker is lost."""

import asyncio
import time
from collections.abc import AsyncGenerator, Container, Mapping
from contextlib import ExitStack, aclosing
from dataclasses import replace

from splitserve import fingerprint
from splitserve.errors import UnavailableError
from splitserve.gateway.fleet import Fleet
from splitserve.gateway.link import WorkerLostError
from splitserve.gateway.router import Router
from splitserve.naming import page_names
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.request import Request, Token, Trace

_RETRY_SECONDS = 0.1
_RESTART_WAIT_SECONDS = 60.0
# A request that kills its worker must not go on to kill them all.
_ATTEMPTS = 3
_SOURCES = 2

_Arrived = dict[int, list[Token]]


class Dispatcher:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._router = fleet, Router()

    async def generate(self, wanted: Mapping[int, Request]) -> AsyncGenerator[_Arrived]:
        """Run branches over one prompt, until the caller has removed each from `wanted`.

        A request is a value, so after a lost worker it is submitted again with its output.
        """
        outputs = {branch: list(request.output) for branch, request in wanted.items()}
        traces, began = dict.fromkeys(wanted, Trace()), time.monotonic()
        numerics: Mapping[str, str] = {}  # Only an equal worker continues with the same tokens.
        for attempt in range(_ATTEMPTS):
            decoders = await self._await_decoders(next(iter(wanted.values())), numerics)
            elapsed_ms = (time.monotonic() - began) * 1e3
            earlier = {branch: _padded(traces[branch], elapsed_ms) for branch in wanted if attempt}
            resumed = {branch: _resumed(wanted[branch], outputs[branch]) for branch in wanted}
            try:
                async with aclosing(self._attempt(resumed, decoders, wanted)) as stream:
                    async for worker, arrived in stream:
                        numerics = worker.fingerprint
                        for branch, tokens in arrived.items():
                            if past := earlier.get(branch):
                                tokens[:] = [
                                    replace(t, trace=_joined(past, t.trace)) for t in tokens
                                ]
                            outputs[branch] += [token.id for token in tokens]
                            traces[branch] = tokens[-1].trace
                        yield arrived
            except WorkerLostError:
                continue
            return
        raise UnavailableError(f"{_ATTEMPTS} decode workers were lost while serving this request")

    async def _attempt(
        self,
        branches: dict[int, Request],
        decoders: dict[str, pb.InfoResponse],
        wanted: Container[int],
    ) -> AsyncGenerator[tuple[pb.InfoResponse, _Arrived]]:
        request = next(iter(branches.values()))
        page_size = next(iter(decoders.values())).page_size_tokens
        names = page_names(request.namespace, request.prompt, page_size)
        address = self._router.rank(list(decoders), names)[0]
        decoder, link = decoders[address], self._fleet.links[address]
        partners = self._fleet.partners(decoder, len(request.prompt) - 1)
        sources = self._router.rank(list(partners), names)[:_SOURCES]
        with self._router.dispatch(address, names, decoder.pages.total), ExitStack() as prefill:
            for source in sources[:1]:
                capacity = partners[source].pages.total
                prefill.enter_context(self._router.dispatch(source, names, capacity))
            async with aclosing(link.generate(branches, sources, wanted)) as stream:
                async for arrived in stream:
                    prefill.close()  # The first token shows that its work is done.
                    yield decoder, arrived

    async def _await_decoders(
        self, request: Request, numerics: Mapping[str, str]
    ) -> dict[str, pb.InfoResponse]:
        for _ in range(round(_RESTART_WAIT_SECONDS / _RETRY_SECONDS)):
            if self._fleet.stopped:
                raise UnavailableError("the server is shutting down")
            decoders = {
                address: info
                for address, info in self._fleet.up("decode", request.max_length - 1).items()
                if not fingerprint.difference(numerics, info.fingerprint)
            }
            if decoders:
                return decoders
            await asyncio.sleep(_RETRY_SECONDS)
        raise UnavailableError(f"no decode worker came back within {_RESTART_WAIT_SECONDS:g} s")


def _resumed(request: Request, output: list[int]) -> Request:
    """The prompt's scores have come with the first token."""
    return replace(request, output=tuple(output), scoring=None if output else request.scoring)


def _padded(trace: Trace, elapsed_ms: float) -> Trace:
    """The time that no worker has accounted for was spent waiting for one."""
    worked_ms = trace.prefill_ms + trace.transfer_ms + trace.decode_ms
    return replace(trace, queue_ms=round(max(trace.queue_ms, elapsed_ms - worked_ms), 3))


def _joined(earlier: Trace, later: Trace) -> Trace:
    """Times and movement add up. The prompt keeps its first account."""
    sums = {name: round(value + getattr(later, name), 3) for name, value in vars(earlier).items()}
    first = earlier if earlier.computed else later
    return replace(Trace(**sums), cached=first.cached, computed=first.computed)
