"""One attempt to run a request: it chooses the workers, and streams the tokens back."""

from collections.abc import AsyncGenerator, Container
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from splitserve.common.page_hash import hash_pages
from splitserve.gateway.budget import TimeSlice
from splitserve.gateway.cluster.fleet import Fleet
from splitserve.gateway.cluster.generate_stream import TokensByChoice
from splitserve.gateway.cluster.placement import Prompt
from splitserve.gateway.cluster.worker_client import WorkerClient
from splitserve.gateway.deadline import Deadline
from splitserve.observability import tracing
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.request import IMAGES, NO_PRECEDENCE, Precedence, Request, Retention
from splitserve.rpc import wire

_SEES = frozenset({IMAGES})


@dataclass(frozen=True, kw_only=True)
class CallContext:
    """Settings that go with a request to its workers, but do not affect which tokens it gets."""

    trace_context: tracing.Context
    deadline: Deadline
    # The caller gave no `max_tokens`, so the request may begin on a worker with a smaller pool.
    open_ended: bool
    retention: Retention | None = None
    job_id: int = 0  # tells workers which requests belong to one API call
    precedence: Precedence = NO_PRECEDENCE
    backlog_share: float = 1  # of the gateway's queued prompts that go before it, among tenants
    # A job's groups share this. When a worker is lost, thousands may start an attempt at once.
    time_slice: TimeSlice = field(default_factory=TimeSlice)


class Attempt:
    """One attempt to generate a request's choices, all on the same decode worker.

    The constructor chooses the workers, and adds the request to their load in the router.

    The gateway talks only to the decode worker, and tells it where to fetch the prompt's pages.
    """

    def __init__(
        self,
        fleet: Fleet,
        requests: dict[int, Request],
        *,
        decode_workers: list[WorkerClient],
        call: CallContext,
    ) -> None:
        router = fleet.router
        first_request = next(iter(requests.values()))
        info = decode_workers[0].info
        page_size = info.page_size_tokens if info else 1
        images = first_request.images
        page_hashes = hash_pages(first_request.namespace, first_request.prompt, page_size, images)

        # With prefill workers, it does not matter which decode worker has encoded what.
        own_images = () if not images or fleet.usable("prefill", features=_SEES) else images
        (decode,) = router.rank(
            _addresses(decode_workers), page_hashes, page_size, images=own_images
        )
        self.worker = fleet.workers[decode.address]
        self.max_length = self.worker.max_length
        # Any worker that gets the prompt must hash its images too.
        features = _SEES if any(item.images for item in requests.values()) else frozenset()
        prefill_workers = _usable_prefill_workers(fleet, self.worker, requests, features)
        peers = fleet.usable("decode", numerics=self.worker.numerics, features=features)
        # Otherwise the load would decide the answer's low bits.
        is_alike = all(
            other.exact_numerics == self.worker.exact_numerics for other in prefill_workers
        )
        prompt = Prompt(
            page_hashes=page_hashes,
            page_size=page_size,
            num_tokens=len(first_request.prompt) + len(first_request.output),
            num_sequences=len(requests),
            backlog_share=call.backlog_share,
            images=images,
        )
        self._route = fleet.placer.route(
            prompt,
            decode,
            prefill_addresses=_addresses(prefill_workers),
            peer_addresses=_addresses(peers),
            follows_load=fleet.follows_load and is_alike,
        )

        self._requests = requests
        if call.open_ended:
            self._requests = {
                choice: _limited_to(request, self.max_length)
                for choice, request in requests.items()
            }
        self._routing = pb.Submit(
            sources=wire.encode_sources(self._route.sources),
            context=call.trace_context,
            timeout_seconds=call.deadline.remaining_seconds,
            job=call.job_id,
            precedence=call.precedence._asdict(),
        )
        if call.retention:
            self._routing.retention.MergeFrom(pb.Retention(**call.retention._asdict()))
            fleet.record_program(call.retention.program, decode.address)

    async def stream(self, unfinished: Container[int]) -> AsyncGenerator[TokensByChoice]:
        """Submit the requests, and yield tokens until no choice is left in `unfinished`."""
        stream = self.worker.generate_stream.generate(self._requests, self._routing, unfinished)
        async with aclosing(stream):
            async for new_tokens in stream:
                self._route.finish_prompt()
                yield new_tokens

    def close(self) -> None:
        """Remove this attempt from the load that the router counts for its workers."""
        self._route.close()


def _usable_prefill_workers(
    fleet: Fleet,
    decode_worker: WorkerClient,
    requests: dict[int, Request],
    features: frozenset[str],
) -> list[WorkerClient]:
    """Return the prefill workers that can compute these prompts for a decode worker."""
    longest_prompt = max(len(request.prompt) for request in requests.values())
    return fleet.usable(
        "prefill",
        length=max(1, longest_prompt - 1),  # The decode worker computes the last token itself.
        numerics=decode_worker.numerics,
        adapter=next(iter(requests.values())).adapter,
        features=features,
    )


def _limited_to(request: Request, max_length: int) -> Request:
    """Return the request with a `max_tokens` that keeps the sequence within `max_length`."""
    assert request.params
    max_tokens = min(request.params.max_tokens, max_length - len(request.prompt))
    return replace(request, params=replace(request.params, max_tokens=max_tokens))


def _addresses(workers: list[WorkerClient]) -> list[str]:
    return [worker.address for worker in workers]
