"""How many tokens one gateway relays, from a simulated worker to 256 streamed chat replies.

    python -m benchmarks.relay [--offered 30000]

The gateway is real, and has a process of its own. This one plays the worker and the clients.
"""

import argparse
import asyncio
import itertools
import json
import time
from collections.abc import AsyncIterator
from typing import Any

import grpc
import psutil
import uvloop

from splitserve.models.spec import load_spec
from splitserve.pretrained import checkpoint, fingerprint
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.proto.worker.v1 import worker_pb2_grpc as rpc
from tests.support.servers import Server

MODEL, STREAMS, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 256, 1000


class SimulatedWorker(rpc.WorkerServiceServicer):
    """Each step gives every stream one token."""

    def __init__(self, tokens_per_second: float) -> None:
        folder = checkpoint.fetch(MODEL, weights=False)
        self._step_seconds = STREAMS / tokens_per_second
        self._info = pb.InfoResponse(
            role="decode",
            fingerprint=fingerprint.of_model(folder, load_spec(folder).digest()),
            max_length_tokens=8192,
            max_running_requests=STREAMS,
            page_size_tokens=16,
            pages={"total": 1 << 16},
        )

    async def Watch(self, request: Any, context: Any) -> AsyncIterator[pb.WatchResponse]:
        for number in itertools.count():
            yield pb.WatchResponse(number=number, snapshot=not number, info=self._info)
            await asyncio.sleep(0.5)

    async def Generate(self, requests: Any, context: Any) -> AsyncIterator[pb.GenerateResponse]:
        ids = [(await anext(requests)).submit.branches[0].id for _ in range(STREAMS)]

        def step(token: int, finish: str = "") -> pb.GenerateResponse:
            own = pb.Token(
                id=token, logprob=-1, finish=finish, trace={"computed": 9, "decode_ms": 1}
            )
            return pb.GenerateResponse(outputs=[pb.Output(id=each, token=own) for each in ids])

        steps, began = [step(token) for token in range(1000, 1050)], time.perf_counter()
        for count in range(TOKENS - 1):
            await asyncio.sleep(began + count * self._step_seconds - time.perf_counter())
            yield steps[count % len(steps)]
        yield step(1000, "length")
        await asyncio.Future()


async def stream(url: str) -> int:
    """How many events it took."""
    fields = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": TOKENS}
    body = json.dumps(fields | {"stream": True, "stream_options": {"include_usage": True}})
    reader, writer = await asyncio.open_connection(*url.removeprefix("http://").split(":"))
    head = f"Host: a\r\nConnection: close\r\nContent-Length: {len(body)}"
    writer.write(f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
    reply = await reader.read()
    writer.close()
    if b'"completion_tokens":%d,' % TOKENS not in reply:
        raise SystemExit(f"a reply was cut short: {reply[-300:]!r}")
    return reply.count(b"data: {")


async def measure(offered: float) -> None:
    worker, server = SimulatedWorker(offered), grpc.aio.server()
    rpc.add_WorkerServiceServicer_to_server(worker, server)
    rpc.add_DecodeServiceServicer_to_server(worker, server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    gateway = Server(MODEL, "--decode-workers", address, role="gateway")
    await asyncio.to_thread(gateway.__enter__)
    try:
        process = psutil.Process(gateway.popen.pid)
        began, used = time.perf_counter(), sum(process.cpu_times()[:2])
        events = sum(await asyncio.gather(*(stream(gateway.url) for _ in range(STREAMS))))
        took, used = time.perf_counter() - began, sum(process.cpu_times()[:2]) - used
    finally:
        gateway.popen.kill()
        await server.stop(None)
    tokens = STREAMS * TOKENS
    print(
        f"{tokens / took:,.0f} tokens/s of {offered:,.0f} offered, {tokens / events:.2f} in each"
        f" event, on {used / took:.0%} of a core"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--offered", type=float, default=30_000, help="tokens a second")
    uvloop.run(measure(parser.parse_args().offered))
