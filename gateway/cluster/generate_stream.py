"""The one gRPC Generate stream that carries all of a gateway's requests to a decode worker."""

import asyncio
import contextvars
import itertools
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Container, Mapping
from typing import TypeAlias

import grpc

from splitserve.errors import SplitserveError
from splitserve.gateway import budget
from splitserve.gateway.cluster.coalescer import TokenCoalescer
from splitserve.gateway.cluster.submits import split_branches
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.proto.worker.v1 import worker_pb2_grpc as rpc
from splitserve.request import Request, Token
from splitserve.rpc import wire
from splitserve.rpc.responses import ResponseReader

logger = logging.getLogger(__name__)


class WorkerLostError(Exception):
    """The worker died or fell silent. Its requests can resume on another."""


TokensByChoice: TypeAlias = dict[int, list[Token]]
# What has come for one call of `generate`, as pairs of a branch id and an event.
_Inbox = asyncio.Queue[tuple[int, Token | SplitserveError | WorkerLostError]]


class GenerateStream:
    """Multiplexes requests over one stream, so that all the tokens of a step are one message.

    On the wire each choice is a "branch", with an id that is unique within the stream.
    """

    def __init__(
        self,
        channel: grpc.aio.Channel,
        *,
        metadata: tuple[tuple[str, str], ...],
        on_break: Callable[[], None],
    ) -> None:
        self._branch_ids = itertools.count()
        self._on_break = on_break
        self._inboxes: dict[int, _Inbox] = {}  # by the id of each branch that the worker is running
        self._responses = ResponseReader()  # Those same branches are open in it.
        # Events wait here, with their inbox and branch id, until the coalescer delivers them.
        self._undelivered: list[tuple[_Inbox, int, Token | SplitserveError]] = []
        self._coalescer = TokenCoalescer(self._deliver)
        self._outbox: asyncio.Queue[pb.GenerateRequest | None] = asyncio.Queue()  # None ends it.
        self._outbox_is_empty = asyncio.Event()  # It is also set once the stream has closed.
        self._is_closed = False
        self._call = rpc.DecodeServiceStub(channel).Generate(self._outgoing(), metadata=metadata)
        # The reader outlives the request that opened it, whose id must not be on its log lines.
        self._reader = asyncio.create_task(self._read(), context=contextvars.Context())

    async def generate(
        self, requests: Mapping[int, Request], routing: pb.Submit, unfinished: Container[int]
    ) -> AsyncGenerator[TokensByChoice]:
        """Submit a request for each choice, and yield their tokens by choice as they arrive.

        Each item has all the tokens that came since the one before. `routing` has the fields of the
        Submit message that are not part of a request. A choice is cancelled when the caller removes
        it from `unfinished`, and all are cancelled when the generator is closed.
        """
        choices = {next(self._branch_ids): choice for choice in requests}  # by branch id
        branches = {branch_id: requests[choice] for branch_id, choice in choices.items()}
        inbox = _Inbox()
        for branch_id in choices:
            self._inboxes[branch_id] = inbox
            self._responses.open(branch_id)
        try:
            await self._submit(branches, routing)
            while choices:
                events = [await inbox.get()]
                while not inbox.empty():
                    events.append(inbox.get_nowait())
                new_tokens: TokensByChoice = {}
                for branch_id, event in events:
                    if branch_id in choices and isinstance(event, Token):
                        new_tokens.setdefault(choices[branch_id], []).append(event)
                if new_tokens:
                    yield new_tokens
                finished = [
                    branch_id for branch_id, choice in choices.items() if choice not in unfinished
                ]
                for branch_id in finished:
                    self._cancel(branch_id)
                    del choices[branch_id]
                # Errors come last, since one does not matter if its choice has just finished.
                for branch_id, event in events:
                    if branch_id in choices and isinstance(event, Exception):
                        raise event
        finally:
            for branch_id in choices:
                self._cancel(branch_id)

    def release_program(self, program: str) -> None:
        """Tell the worker that it need not retain a program's pages any longer."""
        self._outbox.put_nowait(pb.GenerateRequest(release=pb.Retention(program=program)))

    def close(self) -> None:
        """End the stream. Each open request gets the tokens that came, then `WorkerLostError`."""
        self._reader.cancel()
        self._call.cancel()
        self._outbox.put_nowait(None)
        self._is_closed = True
        self._outbox_is_empty.set()
        self._deliver()
        while self._inboxes:
            branch_id, inbox = self._inboxes.popitem()
            inbox.put_nowait((branch_id, WorkerLostError()))

    async def _submit(self, branches: dict[int, Request], routing: pb.Submit) -> None:
        """Send the branches to the worker, in as many messages as their size calls for."""
        if len(branches) == 1:
            self._outbox.put_nowait(_encode_submit(branches, routing))
            return
        messages = (_encode_submit(batch, routing) for batch in split_branches(branches))
        num_unsent = len(branches)
        while num_unsent and not self._is_closed:
            message = await budget.run_in_thread(messages.__next__)
            self._outbox.put_nowait(message)
            num_unsent -= len(message.submit.branches)
            if num_unsent and not self._is_closed:  # Other requests' messages go in between.
                self._outbox_is_empty.clear()
                await self._outbox_is_empty.wait()

    def _cancel(self, branch_id: int) -> None:
        """Cancel a branch on the worker, unless it has ended there already."""
        self._responses.close(branch_id)
        if self._inboxes.pop(branch_id, None):
            self._outbox.put_nowait(pb.GenerateRequest(cancel=pb.Cancel(id=branch_id)))

    def _deliver(self) -> None:
        for inbox, branch_id, event in self._undelivered:
            inbox.put_nowait((branch_id, event))
        self._undelivered.clear()

    async def _outgoing(self) -> AsyncIterator[pb.GenerateRequest]:
        while message := await self._outbox.get():
            yield message
            if self._outbox.empty():
                self._outbox_is_empty.set()

    def _receive(self, response: pb.GenerateResponse) -> None:
        for branch_id, event in self._responses.read(response):
            self._undelivered.append((self._inboxes[branch_id], branch_id, event))
            if isinstance(event, SplitserveError) or event.finish:
                del self._inboxes[branch_id]

    async def _read(self) -> None:
        """Queue the worker's outputs for their requests. When the stream ends, call `on_break`."""
        try:
            while True:
                response = await self._call.read()
                if not isinstance(response, pb.GenerateResponse):  # It is gRPC's EOF.
                    break
                self._receive(response)
                self._coalescer.schedule_delivery()
        except grpc.aio.AioRpcError as error:
            logger.debug("a Generate stream broke: %s", error.details())
        except Exception:
            logger.exception("a Generate stream could not be read")
        self._on_break()


def _encode_submit(branches: Mapping[int, Request], routing: pb.Submit) -> pb.GenerateRequest:
    submit = wire.encode_requests(branches)
    submit.MergeFrom(routing)
    submit.reads_plain_tokens = True
    return pb.GenerateRequest(submit=submit)
