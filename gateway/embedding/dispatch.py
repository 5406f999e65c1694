"""Runs one prompt of the kind "embed" on the fleet, and again if its worker is lost."""

from contextlib import closing

from splitserve.common.page_hash import hash_pages
from splitserve.errors import UnavailableError
from splitserve.gateway.attempt import CallContext
from splitserve.gateway.cluster.fleet import Fleet
from splitserve.gateway.cluster.generate_stream import WorkerLostError
from splitserve.gateway.cluster.worker_client import WorkerClient
from splitserve.gateway.metrics import Metrics
from splitserve.gateway.retries import Retries
from splitserve.request import Embedding, Request
from splitserve.rpc import wire


async def dispatch(
    request: Request, *, call: CallContext, fleet: Fleet, metrics: Metrics
) -> Embedding:
    """Return a request's embedding from a prefill worker, or from a decode worker if none can."""
    retries = Retries(fleet, metrics, adapter=request.adapter, features=request.features)
    while True:
        await call.time_slice.yield_if_over()
        retries.check()
        usable = [
            worker
            for role in ("prefill", "decode")
            for worker in fleet.usable(
                role, length=len(request.prompt), adapter=request.adapter, features=request.features
            )
        ]
        workers = retries.candidates(usable)
        if not workers:
            await retries.wait_for_worker()
            continue
        prefill_workers = [worker for worker in workers if worker.role == "prefill"]
        try:
            return await _attempt(request, call, fleet, prefill_workers or workers, retries)
        except WorkerLostError:
            retries.record_loss()
        except UnavailableError:
            await retries.wait_after_refusal()


async def _attempt(
    request: Request, call: CallContext, fleet: Fleet, workers: list[WorkerClient], retries: Retries
) -> Embedding:
    """Run a request on the worker that the router prefers, and count it in that worker's load."""
    page_size = workers[0].info.page_size_tokens if workers[0].info else 1
    page_hashes = hash_pages(request.namespace, request.prompt, page_size)
    # A page saves no work if the outputs of its tokens are pooled.
    reusable = page_hashes[: request.first_pooled_position // page_size]
    (placement,) = fleet.router.rank([worker.address for worker in workers], reusable, page_size)
    worker = fleet.workers[placement.address]
    retries.last_worker = worker
    message = wire.encode_embed_request(request)
    message.context.update(call.trace_context)
    message.job = call.job_id
    message.precedence.tenant, message.precedence.priority = call.precedence
    with closing(fleet.router.book(placement, page_hashes, page_size)):
        return wire.decode_embedding(await worker.embed(message))
