"""A caller's gRPC channel to a gateway, which turns gRPC's errors into ours."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import Message

from splitserve.errors import InvalidRequestError, SplitserveError
from splitserve.proto.v1 import inference_pb2_grpc as rpc
from splitserve.rpc import network
from splitserve.rpc.network import MAX_REQUEST_BYTES
from splitserve.rpc.security import bearer
from splitserve.rpc.status import from_rpc_error

Tls: TypeAlias = bool | str | PathLike[str]
"""False for no TLS, True to trust the system's authorities, or the file of one to trust."""


class Connection:
    """A channel to one gateway, which sends the API key with every call."""

    def __init__(self, address: str, api_key: str | None, tls: Tls, timeout: float | None) -> None:
        self._address = address
        self._metadata = bearer(api_key)
        self._timeout = timeout
        self._channel = _open_channel(address, tls)
        self._stub = rpc.InferenceServiceStub(self._channel)
        self._closed = False

    def call(self, method: str, request: Message, timeout: float | None = None) -> Any:
        """Call a method of the inference service, and return its response.

        A streaming method returns the call in progress instead, which `responses` reads.
        """
        # The server would refuse it with the status of an overload, although no retry can help.
        size = request.ByteSize()
        if size > MAX_REQUEST_BYTES:
            raise InvalidRequestError(
                f"the request is too large: it has {size} bytes, and the limit is"
                f" {MAX_REQUEST_BYTES}"
            )
        with self._translating_errors():
            send = getattr(self._stub, method)
            return send(request, metadata=self._metadata, timeout=timeout or self._timeout)

    def responses(self, call: Any) -> Generator[Any]:
        """Yield the responses of a streaming call. Closing the generator cancels the call."""
        try:
            with self._translating_errors():
                yield from call
        finally:
            call.cancel()

    def close(self) -> None:
        """Close the channel. Calls in progress, and later ones, fail."""
        self._closed = True
        self._channel.close()

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (grpc.RpcError, ValueError) as error:  # A closed channel raises ValueError.
            if self._closed:
                raise SplitserveError("the connection has been closed") from None
            if not isinstance(error, grpc.RpcError):
                raise
            unavailable = error.code() is grpc.StatusCode.UNAVAILABLE
            prefix = f"{self._address} is unavailable: " if unavailable else ""
            raise from_rpc_error(error, prefix) from None


def _open_channel(address: str, tls: Tls) -> grpc.Channel:
    if tls is False:
        return grpc.insecure_channel(address, network.CHANNEL_OPTIONS)
    authority = None if tls is True else Path(tls).read_bytes()
    credentials = grpc.ssl_channel_credentials(authority)
    return grpc.secure_channel(address, credentials, network.CHANNEL_OPTIONS)
