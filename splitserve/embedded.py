"""The engine for a script or a notebook."""

import asyncio
import contextlib
import threading
import weakref
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from os import PathLike
from typing import Any, Unpack

from splitserve.client import GenerateOptions, Message, Prompt
from splitserve.client.local_server import LocalServer
from splitserve.client.messages import read_chunk, write_request
from splitserve.errors import SplitserveError
from splitserve.lang.gateway_backend import RuntimeEndpoint
from splitserve.proto.v1 import inference_pb2 as pb
from splitserve.reply import Chunk, collect
from splitserve.request import MAX_CHOICES


class Engine(RuntimeEndpoint):
    """A whole server in child processes, which end with this one. It is a back end of programs too.

    One prompt gives one `Completion`. A list of prompts, or `n`, gives a list.
    """

    def __init__(self, model: str | PathLike[str] | None = None, **flags: Any) -> None:
        """`flags` are those of `splitserve serve`, as in `dtype="float32"`."""
        if (model := model or flags.pop("model_path", None)) is None:
            raise TypeError("Engine needs a model's name or folder")
        server = LocalServer(list(_written({"model": model, **flags})))
        self._stop = weakref.finalize(self, server.stop)
        super().__init__(server.url, server.api_key, grpc_address=server.grpc_address)

    def generate(
        self, prompts: Prompt | Sequence[Prompt], n: int = 1, **options: Unpack[GenerateOptions]
    ) -> Any:
        batch = _Batch(prompts, n, options)
        return batch.result([list(self._chunks(request)) for request in batch.requests])

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        n: int = 1,
        **options: Unpack[GenerateOptions],
    ) -> Any:
        return self.generate(_conversations(messages), n, **options)

    def stream(
        self, prompt: Prompt, n: int = 1, **options: Unpack[GenerateOptions]
    ) -> Generator[Chunk]:
        """Closing the generator cancels the request."""
        return self._chunks(write_request([prompt], {**options, "n": n}))

    async def generate_async(
        self, prompts: Prompt | Sequence[Prompt], n: int = 1, **options: Unpack[GenerateOptions]
    ) -> Any:
        batch = _Batch(prompts, n, options)
        chunks = [[each async for each in self._chunks_async(own)] for own in batch.requests]
        return batch.result(chunks)

    async def chat_async(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        n: int = 1,
        **options: Unpack[GenerateOptions],
    ) -> Any:
        return await self.generate_async(_conversations(messages), n, **options)

    def stream_async(
        self, prompt: Prompt, n: int = 1, **options: Unpack[GenerateOptions]
    ) -> AsyncGenerator[Chunk]:
        return self._chunks_async(write_request([prompt], {**options, "n": n}))

    def close(self) -> None:
        super().close()
        self._stop()

    shutdown = close

    def _chunks(self, request: pb.GenerateRequest) -> Generator[Chunk]:
        call = self._connection.call("Generate", request)
        with contextlib.closing(self._connection.responses(call)) as responses:
            yield from map(read_chunk, responses)

    async def _chunks_async(self, request: pb.GenerateRequest) -> AsyncGenerator[Chunk]:
        """A thread reads the call, so that the engine is tied to no one event loop."""
        loop, inbox = asyncio.get_running_loop(), asyncio.Queue[Chunk | SplitserveError | None]()
        call = self._connection.call("Generate", request)

        def relay() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has been closed.
                try:
                    for response in self._connection.responses(call):
                        loop.call_soon_threadsafe(inbox.put_nowait, read_chunk(response))
                    loop.call_soon_threadsafe(inbox.put_nowait, None)
                except SplitserveError as error:
                    loop.call_soon_threadsafe(inbox.put_nowait, error)

        threading.Thread(target=relay, daemon=True).start()
        try:
            while item := await inbox.get():
                if isinstance(item, SplitserveError):
                    raise item
                yield item
        finally:
            call.cancel()


class _Batch:
    """Any number of prompts, sorted so that those with a prefix in common run together."""

    def __init__(self, given: Any, n: int, options: Mapping[str, Any]) -> None:
        if not hasattr(n, "__index__"):
            raise TypeError(f"n is a count, not {n!r}: give options as keywords, like max_tokens=8")
        items = given if isinstance(given, str | bytes | Mapping) else list(given)
        is_list = isinstance(items, list) and not any(
            isinstance(item, Mapping | Integral) for item in items[:1]
        )
        prompts, self._n, self._is_list = items if is_list else [items], n, is_list or n > 1
        order = sorted(range(len(prompts)), key=lambda index: repr(prompts[index]))
        size = max(1, MAX_CHOICES // max(1, n))
        self._slices = [order[start : start + size] for start in range(0, len(order), size)]
        self.requests = [
            write_request([prompts[index] for index in own], {**options, "n": n})
            for own in self._slices
        ]

    def result(self, replies: list[list[Chunk]]) -> Any:
        n = self._n
        completions = [
            replace(each, choice=own[each.choice // n] * n + each.choice % n)
            for own, chunks in zip(self._slices, replies, strict=True)
            for each in collect(chunks)
        ]
        completions.sort(key=lambda each: each.choice)
        return completions if self._is_list else completions[0]


def _conversations(messages: Any) -> Any:
    listed = isinstance(messages, Sequence) and not isinstance(messages, str)
    if not listed or any(isinstance(each, str | int) for each in messages):
        raise TypeError("chat takes a list of messages, or a list of such lists")
    return messages


def _written(flags: Mapping[str, Any]) -> Iterator[str]:
    for name, value in flags.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, Mapping):
            value = [f"{key}={own}" for key, own in value.items()]
        for each in value if isinstance(value, list | tuple) else [value]:
            if each is not None and each is not False:
                yield flag if each is True else f"{flag}={each}"
