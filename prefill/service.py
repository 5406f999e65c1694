"""How a worker answers a request for pages: it computes those that it does not have."""

from splitserve.engine.core import EngineCore
from splitserve.engine.scheduling.sequence import Listener, Sequence
from splitserve.observability.tracing import REQUEST_ID, Context
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.request import Request
from splitserve.rpc import wire
from splitserve.transfer.server import serve_cached


def start_prompt(
    engine: EngineCore, message: pb.Open, listener: Listener, context: Context
) -> Sequence:
    """Submit the prompt that opens a lease, and return the sequence that will hold its pages.

    The scheduler declines it if the worker's role is decode.
    """
    if message.cached_only:
        return serve_cached(engine, message, listener, context)
    request = Request(
        prompt=tuple(message.tokens),
        namespace=message.namespace,
        params=None,
        scoring=wire.decode_scoring(message.scoring),
        adapter=message.adapter,
        images=wire.decode_images(message.images),
    )
    engine.check(request)
    return engine.submit(
        request,
        listener,
        sources=wire.decode_sources(message.lenders, context),
        job=context.get(REQUEST_ID) or None,  # All the prompts of an API call carry its id.
        snapshot_places=message.snapshot_places,
        precedence=wire.decode_precedence(message.precedence),
    )
