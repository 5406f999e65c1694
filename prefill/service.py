"""What a prefill worker makes of a call for pages: it computes those that it lacks."""

from splitserve import wire
from splitserve.engine.loop import Engine
from splitserve.engine.sequence import Listener, Sequence
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.request import Request
from splitserve.tracing import Context
from splitserve.transfer.lender import lend_cached


def start_prompt(engine: Engine, order: pb.Open, listener: Listener, context: Context) -> Sequence:
    if order.cached_only:
        return lend_cached(engine, order, listener, context)
    scoring = wire.decode_scoring(order.scoring)
    request = Request(
        tuple(order.tokens), order.namespace, None, scoring=scoring, adapter=order.adapter
    )
    engine.check(request)
    return engine.submit(request, listener, wire.decode_sources(order.lenders, context))
