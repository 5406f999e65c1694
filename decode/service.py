"""The Decode gRPC service, through which gateways submit requests and receive their tokens.

Each gateway keeps one `Generate` stream open for all its requests, and gets one message for each
step. A `Submit` message has one or more branches, which are sequences that share a prefix, such as
the choices of one request. Outputs and cancellations name a branch by its id.
"""

import asyncio
from collections.abc import AsyncIterator
from weakref import WeakValueDictionary

from splitserve.decode.submission import Job, Submission
from splitserve.engine.core import EngineCore
from splitserve.grammar.compiler import GrammarCompiler
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.rpc.responses import ResponseWriter


class DecodeService:
    """Implements the gRPC service. `grammars` is None for a model without a tokenizer."""

    def __init__(self, engine: EngineCore, grammars: GrammarCompiler | None) -> None:
        self._engine = engine
        self._grammars = grammars

    async def Generate(
        self, requests: AsyncIterator[pb.GenerateRequest], context: object
    ) -> AsyncIterator[pb.GenerateResponse]:
        """Serve one gateway until it closes its stream, and then cancel what it left running."""
        stream = _GatewayStream(self._engine, self._grammars)
        reader = asyncio.create_task(stream.read(requests))
        try:
            while response := await stream.take_response():
                yield response
            await reader
        finally:
            reader.cancel()


class _GatewayStream:
    """One gateway's `Generate` stream, with all the requests that it has open.

    If the gateway reads slowly, their tokens queue up here, and no step waits.
    """

    def __init__(self, engine: EngineCore, grammars: GrammarCompiler | None) -> None:
        self._engine = engine
        self._grammars = grammars
        self._submissions: dict[int, Submission] = {}  # by the id of each open branch
        self._jobs = WeakValueDictionary[int, Job]()  # Each lasts as long as its submissions.
        self._has_outputs = asyncio.Event()  # It is also set when the stream closes.
        self._responses = ResponseWriter(on_first_event=self._has_outputs.set)
        self._is_open = True

    async def read(self, messages: AsyncIterator[pb.GenerateRequest]) -> None:
        """Act on the gateway's messages until they end, and then close every open branch."""
        try:
            async for message in messages:
                if message.HasField("submit"):
                    self._submit(message.submit)
                elif message.HasField("release"):
                    self._engine.release_program(message.release.program)
                else:
                    self._close_branch(message.cancel.id)
        finally:
            for branch_id in list(self._submissions):
                self._close_branch(branch_id)
            self._is_open = False
            self._has_outputs.set()

    async def take_response(self) -> pb.GenerateResponse | None:
        """Wait for outputs and return them all. None means that the stream has closed."""
        if self._is_open:
            await self._has_outputs.wait()
        self._has_outputs.clear()
        return self._responses.take_response()

    def _submit(self, submit: pb.Submit) -> None:
        if not submit.branches:
            return
        job = self._jobs.get(submit.job) or Job(self._engine.scheduler.policy.max_running)
        if submit.job:
            self._jobs[submit.job] = job
        submission = Submission(
            engine=self._engine,
            grammars=self._grammars,
            job=job,
            submit=submit,
            send=self._send,
            send_plain=self._responses.add_plain_token if submit.reads_plain_tokens else None,
        )
        for branch in submit.branches:
            self._submissions[branch.id] = submission

    def _send(self, output: pb.Output, is_last: bool) -> None:
        self._responses.add_output(output)
        if is_last:
            self._close_branch(output.id)

    def _close_branch(self, branch_id: int) -> None:
        if submission := self._submissions.pop(branch_id, None):
            submission.close_branch(branch_id)
