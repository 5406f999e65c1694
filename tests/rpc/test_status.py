"""An error that a real gRPC server raises reaches its client as the same error."""

import asyncio

import grpc
import pytest

from splitserve import errors
from splitserve.rpc.status import abort_on_error, from_rpc_error


async def call_a_handler_that_raises(error):
    """Return the client's `RpcError`."""

    async def handler(request, context):
        async with abort_on_error(context):
            raise error

    methods = {"Fail": grpc.unary_unary_rpc_method_handler(handler)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Test", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            with pytest.raises(grpc.RpcError) as caught:
                await channel.unary_unary("/Test/Fail")(b"")
    finally:
        await server.stop(grace=None)
    return caught.value


@pytest.mark.parametrize(
    ("error_class", "status"),
    [
        (errors.SplitserveError, grpc.StatusCode.INTERNAL),
        (errors.InvalidRequestError, grpc.StatusCode.INVALID_ARGUMENT),
        (errors.AuthenticationError, grpc.StatusCode.UNAUTHENTICATED),
        (errors.NotFoundError, grpc.StatusCode.NOT_FOUND),
        (errors.OverloadedError, grpc.StatusCode.RESOURCE_EXHAUSTED),
        (errors.DeadlineError, grpc.StatusCode.DEADLINE_EXCEEDED),
        (errors.UnavailableError, grpc.StatusCode.UNAVAILABLE),
    ],
)
def test_an_error_keeps_its_class_and_its_message(error_class, status):
    rpc_error = asyncio.run(call_a_handler_that_raises(error_class("the cause")))
    assert rpc_error.code() is status
    error = from_rpc_error(rpc_error, prefix="a worker: ")
    assert type(error) is error_class
    assert str(error) == "a worker: the cause"


def test_an_error_without_a_message_is_named_by_its_status():
    rpc_error = asyncio.run(call_a_handler_that_raises(errors.UnavailableError("")))
    assert str(from_rpc_error(rpc_error)) == "UNAVAILABLE"


def test_any_other_exception_is_left_to_grpc_and_arrives_as_the_base_class():
    rpc_error = asyncio.run(call_a_handler_that_raises(KeyError("a bug")))
    assert rpc_error.code() is grpc.StatusCode.UNKNOWN
    assert type(from_rpc_error(rpc_error)) is errors.SplitserveError
