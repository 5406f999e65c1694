"""A stream and a loop of small requests, which note how long they wait and whether they fail.

They run in a process of their own, so that building a large request does not count as a wait.
"""

import asyncio
import itertools
import multiprocessing
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

import aiohttp

import splitserve
from benchmarks.abuse.server import API_KEY

_PAUSE_SECONDS = 0.02  # between small requests
_TIMEOUT_SECONDS = 60
_STREAM = {"prompt": "Once", "max_tokens": 2000, "ignore_eos": True, "stream": True, "seed": 1}
_QUESTION = "Which of the three rivers that flow through the old town is the longest, and why? "


@dataclass
class Report:
    """What the bystanders have met since the last report."""

    longest_gap_seconds: float = 0.0  # between two events of the stream
    longest_reply_seconds: float = 0.0  # of a small request
    failures: list[str] = field(default_factory=list)


class Bystanders:
    """The end of the pipe on which reports are asked for."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def take_report(self) -> Report:
        """Wait until both bystanders have made progress, and return the report up to then."""
        self._pipe.send(None)
        report: Report = self._pipe.recv()
        return report


@contextmanager
def standing_by(url: str, grpc_address: str) -> Iterator[Bystanders]:
    """Run the bystanders for the length of the block."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_main, args=(url, grpc_address, theirs))
    process.start()
    theirs.close()
    try:
        yield Bystanders(ours)
    finally:
        process.kill()


def _main(url: str, grpc_address: str, pipe: Connection) -> None:
    asyncio.run(_Traffic().run(url, grpc_address, pipe))


class _Traffic:
    def __init__(self) -> None:
        self._report = Report()
        self._streamed = asyncio.Event()
        self._replied = asyncio.Event()

    async def run(self, url: str, grpc_address: str, pipe: Connection) -> None:
        client = splitserve.Client(grpc_address, api_key=API_KEY, timeout=_TIMEOUT_SECONDS)
        session = aiohttp.ClientSession(
            url,
            headers={"authorization": f"Bearer {API_KEY}"},
            timeout=aiohttp.ClientTimeout(sock_read=_TIMEOUT_SECONDS),
            raise_for_status=True,
        )
        async with session, asyncio.TaskGroup() as tasks:
            tasks.create_task(self._stream_forever(session))
            tasks.create_task(self._ask_forever(session, client))
            while True:
                await asyncio.to_thread(pipe.recv)
                for progress in (self._streamed, self._replied):
                    progress.clear()
                    await progress.wait()
                pipe.send(self._report)
                self._report = Report()

    async def _stream_forever(self, session: aiohttp.ClientSession) -> None:
        last_event_at = time.monotonic()
        while True:
            try:
                async with session.post("/v1/completions", json=_STREAM) as response:
                    async for line in response.content:
                        gap_seconds = time.monotonic() - last_event_at
                        last_event_at += gap_seconds
                        report = self._report
                        report.longest_gap_seconds = max(report.longest_gap_seconds, gap_seconds)
                        if line.startswith(b'data: {"error"'):
                            report.failures.append(line.decode())
                        self._streamed.set()
            except (aiohttp.ClientError, TimeoutError) as error:
                self._report.failures.append(f"the stream: {error!r:.200}")
                self._streamed.set()
                await asyncio.sleep(_PAUSE_SECONDS)

    async def _ask_forever(self, session: aiohttp.ClientSession, client: splitserve.Client) -> None:
        """Ask over HTTP and gRPC in turn. Each prompt is new, so it goes to the prefill worker."""
        for number in itertools.count():
            prompt = f"{number}. {_QUESTION}"
            started_at = time.monotonic()
            try:
                if number % 2:
                    await asyncio.to_thread(client.generate, prompt, max_tokens=2)
                else:
                    await _chat(session, prompt, constrained=number % 8 == 0)
            except (aiohttp.ClientError, TimeoutError, splitserve.SplitserveError) as error:
                self._report.failures.append(f"a small request: {error!r:.200}")
            seconds = time.monotonic() - started_at
            self._report.longest_reply_seconds = max(self._report.longest_reply_seconds, seconds)
            self._replied.set()
            await asyncio.sleep(_PAUSE_SECONDS)


async def _chat(session: aiohttp.ClientSession, prompt: str, *, constrained: bool) -> None:
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 2}
    if constrained:  # This grammar is new too, so it has to be compiled.
        body["choices"] = ["Yes", prompt[:8]]
    async with session.post("/v1/chat/completions", json=body) as response:
        await response.read()
