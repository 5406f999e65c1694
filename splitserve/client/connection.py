"""A caller's channel to a gateway."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import grpc

from splitserve.errors import InvalidRequestError, SplitserveError, from_grpc_status
from splitserve.proto.v1 import inference_pb2_grpc as rpc
from splitserve.rpc import network
from splitserve.rpc.security import bearer

Tls: TypeAlias = bool | str | PathLike[str]  # true, or the file of an authority to trust


class Connection:
    def __init__(self, address: str, api_key: str | None, tls: Tls, timeout: float | None) -> None:
        self._address, self._metadata, self._timeout = address, bearer(api_key), timeout
        if tls is False:
            self._channel = grpc.insecure_channel(address, network.CHANNEL_OPTIONS)
        else:
            trusted = grpc.ssl_channel_credentials(None if tls is True else Path(tls).read_bytes())
            self._channel = grpc.secure_channel(address, trusted, network.CHANNEL_OPTIONS)
        self._stub, self._closed = rpc.InferenceServiceStub(self._channel), False

    def call(self, method: str, request: object, timeout: float | None = None) -> Any:
        """The response, or for a streaming method the call, to be read with `responses`."""
        with self._errors():
            send = getattr(self._stub, method)
            return send(request, metadata=self._metadata, timeout=timeout or self._timeout)

    def responses(self, call: Any) -> Generator[Any]:
        try:
            with self._errors():
                yield from call
        finally:
            call.cancel()

    def close(self) -> None:
        self._closed = True
        self._channel.close()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (grpc.RpcError, ValueError) as error:
            if self._closed:
                raise SplitserveError("the connection has been closed") from None
            if not isinstance(error, grpc.RpcError):
                raise
            message = error.details() or error.code().name
            if error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in message:
                # gRPC gives this the status of an overload, but no retry would help.
                raise InvalidRequestError(f"the request is too large: {message}") from None
            if error.code() is grpc.StatusCode.UNAVAILABLE:
                message = f"{self._address} is unavailable: {message}"
            raise from_grpc_status(error.code().name, message) from None
