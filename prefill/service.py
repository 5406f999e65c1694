"""What a prefill worker makes of a call for pages: it computes those that it lacks."""

from splitserve.engine.core import EngineCore
from splitserve.engine.scheduling.sequence import Listener, Sequence
from splitserve.observability.tracing import Context
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.request import Request
from splitserve.rpc import wire
from splitserve.transfer.server import lend_cached


def start_prompt(
    engine: EngineCore, order: pb.Open, listener: Listener, context: Context
) -> Sequence:
    if order.cached_only:
        return lend_cached(engine, order, listener, context)
    scoring = wire.decode_scoring(order.scoring)
    request = Request(
        tuple(order.tokens), order.namespace, None, scoring=scoring, adapter=order.adapter
    )
    engine.check(request)
    return engine.submit(request, listener, wire.decode_sources(order.lenders, context))
