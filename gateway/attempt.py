"""One attempt at a request: which workers it goes to, and what the router is told."""

from collections.abc import AsyncGenerator, Container
from contextlib import aclosing
from dataclasses import dataclass, replace

from splitserve.common.page_hash import hash_pages
from splitserve.gateway.cluster.fleet import Fleet
from splitserve.gateway.cluster.generate_stream import Arrived
from splitserve.gateway.cluster.worker_client import WorkerClient
from splitserve.gateway.deadline import Deadline
from splitserve.observability.tracing import Context
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.request import Request, Retention, Source
from splitserve.rpc import wire

_SOURCES = 2


@dataclass(frozen=True)
class CallContext:
    """What a request has besides its value."""

    context: Context
    deadline: Deadline
    open_ended: bool  # Its `max_tokens` is ours, so it can begin on a worker that holds fewer.
    retention: Retention | None = None


class Attempt:
    def __init__(
        self,
        fleet: Fleet,
        branches: dict[int, Request],
        decoders: list[WorkerClient],
        call: CallContext,
    ) -> None:
        request, router, info = next(iter(branches.values())), fleet.router, decoders[0].info
        page_size = info.page_size_tokens if info else 1
        names = hash_pages(request.namespace, request.prompt, page_size)
        (place,) = router.rank(_addresses(decoders), names, page_size)
        link = self.link = fleet.links[place.address]
        longest = max(len(branch.prompt) for branch in branches.values())
        partners = fleet.usable("prefill", max(1, longest - 1), link.numerics, request.adapter)
        prefills = router.rank(_addresses(partners), names, page_size, _SOURCES)
        # Decode workers hold the answers, which a conversation's next turn has in its prompt.
        equals = _addresses(fleet.usable("decode", 1, link.numerics))
        holder = router.holder(equals, names, place.pages)
        lent = [Source(holder.address, holder.pages * page_size)] if holder else []
        lenders = *lent, Source(link.address, 0)
        sources = *(Source(each.address, None, lenders) for each in prefills), *lent
        self.max_length, self._branches = link.max_length, branches
        if call.open_ended:
            self._branches = {
                branch: _fitted(own, link.max_length) for branch, own in branches.items()
            }
        self._submit = pb.Submit(
            sources=wire.encode_sources(sources),
            context=call.context,
            timeout_seconds=call.deadline.remaining,
        )
        if call.retention:
            self._submit.retention.MergeFrom(pb.Retention(**call.retention._asdict()))
            fleet.note_program(call.retention.program, link.address)
        self._decoding = router.book(place, names, page_size, len(branches))
        needed = prefills[:1] if place.pages < len(names) else []
        self._prefilling = [router.book(each, names, page_size, 1) for each in needed]

    async def stream(self, wanted: Container[int]) -> AsyncGenerator[Arrived]:
        tokens = self.link.session.generate(self._branches, self._submit, wanted)
        async with aclosing(tokens):
            async for arrived in tokens:
                self._prompt_done()
                yield arrived

    def close(self) -> None:
        self._prompt_done()
        self._decoding.close()

    def _prompt_done(self) -> None:
        self._decoding.prompt_done()
        while self._prefilling:
            self._prefilling.pop().close()


def _fitted(request: Request, max_length: int) -> Request:
    assert request.params
    most = min(request.params.max_tokens, max_length - len(request.prompt))
    return replace(request, params=replace(request.params, max_tokens=most))


def _addresses(links: list[WorkerClient]) -> list[str]:
    return [link.address for link in links]
