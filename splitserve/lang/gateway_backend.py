"""The back end for a splitserve gateway."""

import atexit
import contextlib
import itertools
import random
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Self
from urllib.parse import urlsplit

from splitserve.client import http as http_client
from splitserve.client.connection import Connection, Tls
from splitserve.common.transcript import Turns
from splitserve.errors import OverloadedError, SplitserveError, UnavailableError
from splitserve.lang.backend import Backend, Call, Progress, Result, Session
from splitserve.lang.gateway_messages import Exchange, width, write_turns
from splitserve.proto.v1 import inference_pb2 as pb
from splitserve.request import MAX_CHOICES
from splitserve.rpc import network

_PATIENCE_SECONDS = {OverloadedError: 600.0, UnavailableError: 10.0}
_RELEASE_SECONDS = 5.0
_endpoints: weakref.WeakSet["RuntimeEndpoint"] = weakref.WeakSet()


class RuntimeEndpoint(Backend):
    """`base_url` is the gateway's HTTP address. It tells which port takes gRPC."""

    def __init__(
        self,
        base_url: str = "http://127.0.0.1:30000",
        api_key: str | None = None,
        verify: Tls | None = None,
        *,
        grpc_address: str | None = None,
        admin_api_key: str | None = None,
    ) -> None:
        """`verify` is the file of an authority to trust, for https."""
        url = urlsplit(base_url)
        if url.scheme not in ("http", "https") or not url.hostname:
            raise ValueError(f"base_url must be like http://127.0.0.1:30000, not {base_url!r}")
        if verify is False:
            raise ValueError("verify: checking cannot be turned off: give the authority's file")
        self.url, self._tls = base_url.rstrip("/"), url.scheme == "https" and (verify or True)
        self._admin_key = admin_api_key or api_key
        info = http_client.fetch(f"{self.url}/model_info", api_key, self._tls)
        if "grpc_port" not in info:
            raise SplitserveError(f"{self.url} is not splitserve: use the OpenAI back end")
        address = grpc_address or network.address(url.hostname, info["grpc_port"])
        self._connection = Connection(address, api_key, self._tls, None)
        self._running, self._program_ended = Counter[Session](), threading.Condition()
        _endpoints.add(self)

    def batches(self, calls: Sequence[Call]) -> list[list[int]]:
        batches: list[list[int]] = []
        room = 0
        for index, call in enumerate(calls):
            if not batches or width(call) > room:
                batches.append([])
                room = MAX_CHOICES
            batches[-1].append(index)
            room -= width(call)
        return batches

    def run(self, calls: list[Call], session: Session) -> Iterator[tuple[int, Progress | Result]]:
        exchange = Exchange(calls, session)
        return exchange.read(self._responses(exchange.request, session))

    def render(self, turns: Turns) -> str:
        return str(self._connection.call("Render", pb.RenderRequest(turns=write_turns(turns))).text)

    def begin(self, session: Session) -> None:
        with self._program_ended:
            self._running[session] += 1

    def end(self, session: Session) -> None:
        with contextlib.suppress(SplitserveError):  # Then it ends with its time.
            self._release(session)
        with self._program_ended:
            self._running -= Counter([session])
            self._program_ended.notify_all()

    def flush_cache(self) -> None:
        http_client.fetch(f"{self.url}/flush_cache", self._admin_key, self._tls, "POST")

    def get_server_info(self) -> dict[str, Any]:
        return http_client.fetch(f"{self.url}/server_info", self._admin_key, self._tls)

    def close(self) -> None:
        """Programs that are still running fail."""
        self._release_all()
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *rest: object) -> None:
        """Programs that are still running may finish, unless the block has raised."""
        try:
            with self._program_ended:
                self._program_ended.wait_for(lambda: error or not self._running)
        finally:
            self.close()

    def _release(self, session: Session) -> None:
        self._connection.call("Release", pb.ReleaseRequest(program=session.name), _RELEASE_SECONDS)

    def _release_all(self) -> None:
        """A program that has just ended is waited for: its text is still being rendered."""
        with self._program_ended:
            self._program_ended.wait_for(
                lambda: all(session.has_work for session in self._running), _RELEASE_SECONDS
            )
            running = list(self._running)
        with contextlib.suppress(SplitserveError):
            for session in running:
                self._release(session)

    def _responses(self, request: pb.ForkRequest, session: Session) -> Iterator[pb.ForkResponse]:
        """A request that is turned away has done nothing, so it is sent again."""
        since, answered = dict[type, float](), False
        for attempt in itertools.count():
            call = self._connection.call("Fork", request)
            try:
                with session.stopping(call.cancel):
                    for response in self._connection.responses(call):
                        answered = True
                        yield response
                return
            except (OverloadedError, UnavailableError) as error:
                kind, now = type(error), time.monotonic()
                since = {kind: since.get(kind, now)}
                late = now - since[kind] > _PATIENCE_SECONDS[kind]
                pause = random.uniform(0.5, 1) * 0.05 * 2 ** min(attempt, 5)
                if answered or late or session.cancelled.wait(pause):
                    raise


@atexit.register
def _release_at_exit() -> None:
    for endpoint in list(_endpoints):
        endpoint._release_all()
