"""Requests and their results, to and from the worker protocol."""

from typing import cast

from splitserve.errors import SplitserveError, from_grpc_status
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.request import FinishReason, Params, Request, Token, Trace


def encode_request(request: Request, sources: list[str]) -> pb.Submit:
    params = pb.Params(**vars(request.params)) if request.params else None
    return pb.Submit(
        prompt=request.prompt,
        output=request.output,
        namespace=request.namespace,
        params=params,
        sources=sources,
    )


def decode_request(submit: pb.Submit) -> Request:
    given = submit.params
    params = Params(
        max_tokens=given.max_tokens,
        temperature=given.temperature,
        top_p=given.top_p,
        top_k=given.top_k,
        seed=given.seed,
        end_tokens=frozenset(given.end_tokens),
    )
    return Request(tuple(submit.prompt), submit.namespace, params, tuple(submit.output))


def encode_output(request_id: int, event: Token | SplitserveError) -> pb.Output:
    if isinstance(event, SplitserveError):
        error = pb.Error(grpc_status=event.grpc_status, message=str(event))
        return pb.Output(id=request_id, error=error)
    trace = pb.Trace(**vars(event.trace))
    token = pb.Token(id=event.id, logprob=event.logprob, finish=event.finish, trace=trace)
    return pb.Output(id=request_id, token=token)


def decode_output(output: pb.Output) -> Token | SplitserveError:
    if output.HasField("error"):
        return from_grpc_status(output.error.grpc_status, output.error.message)
    token = output.token
    finish = cast("FinishReason | None", token.finish or None)
    return Token(token.id, token.logprob, finish, Trace.read(token.trace))
