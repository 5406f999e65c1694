"""`Engine`: a private server for a script or a notebook, with methods to generate from it."""

import asyncio
import contextlib
import threading
import weakref
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from os import PathLike
from typing import Any, Unpack

from splitserve.client import GenerateOptions, Message, Prompt
from splitserve.client.local_server import LocalServer
from splitserve.client.messages import read_chunk, write_request
from splitserve.client.serve_flags import write_flags
from splitserve.errors import SplitserveError
from splitserve.lang.gateway_backend import RuntimeEndpoint
from splitserve.proto.v1 import inference_pb2 as pb
from splitserve.reply import Chunk, Completion, collect
from splitserve.request import MAX_CHOICES


class Engine(RuntimeEndpoint):
    """A whole server in child processes, which end when this process does.

    It generates from prompts directly, and it is a back end for programs too.
    """

    def __init__(self, model: str | PathLike[str] | None = None, **flags: Any) -> None:
        """Start the server and wait until it is ready, or raise `StartupError`.

        `flags` are those of `splitserve serve`, as in `dtype="float32"`. The server is colocated
        unless you give `prefill=1`.
        """
        model = model or flags.pop("model_path", None)
        if model is None:
            raise TypeError("Engine needs a model's name or folder")
        server = LocalServer(write_flags({"model": model, **flags}))
        self._stop_server = weakref.finalize(self, server.stop)
        super().__init__(server.url, server.api_key, grpc_address=server.grpc_address)

    def generate(
        self, prompts: Prompt | Sequence[Prompt], n: int = 1, **options: Unpack[GenerateOptions]
    ) -> Any:
        """Return the `Completion` of one prompt.

        A list of prompts, or an `n` above 1, gives a list with `n` completions for each prompt in
        turn.
        """
        batch = _PromptBatch(prompts, n, options)
        return batch.result([list(self._chunks(request)) for request in batch.requests])

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        n: int = 1,
        **options: Unpack[GenerateOptions],
    ) -> Any:
        """Answer a conversation, or a list of conversations, as `generate` does."""
        _check_conversations(messages)
        return self.generate(messages, n, **options)

    def stream(
        self, prompt: Prompt, n: int = 1, **options: Unpack[GenerateOptions]
    ) -> Generator[Chunk]:
        """Yield the reply to one prompt as it comes. Closing the generator cancels the request."""
        return self._chunks(write_request([prompt], {**options, "n": n}))

    async def generate_async(
        self, prompts: Prompt | Sequence[Prompt], n: int = 1, **options: Unpack[GenerateOptions]
    ) -> Any:
        """Do what `generate` does, without blocking the event loop."""
        batch = _PromptBatch(prompts, n, options)
        replies = []
        for request in batch.requests:
            replies.append([chunk async for chunk in self._chunks_async(request)])
        return batch.result(replies)

    async def chat_async(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        n: int = 1,
        **options: Unpack[GenerateOptions],
    ) -> Any:
        """Do what `chat` does, without blocking the event loop."""
        _check_conversations(messages)
        return await self.generate_async(messages, n, **options)

    def stream_async(
        self, prompt: Prompt, n: int = 1, **options: Unpack[GenerateOptions]
    ) -> AsyncGenerator[Chunk]:
        """Do what `stream` does, without blocking the event loop."""
        return self._chunks_async(write_request([prompt], {**options, "n": n}))

    def close(self) -> None:
        """Close the connection, and stop the server."""
        super().close()
        self._stop_server()

    shutdown = close

    def _chunks(self, request: pb.GenerateRequest) -> Generator[Chunk]:
        call = self._connection.call("Generate", request)
        with contextlib.closing(self._connection.responses(call)) as responses:
            yield from map(read_chunk, responses)

    async def _chunks_async(self, request: pb.GenerateRequest) -> AsyncGenerator[Chunk]:
        """Yield a request's chunks. A thread reads them, so the engine is tied to no event loop."""
        loop = asyncio.get_running_loop()
        inbox = asyncio.Queue[Chunk | SplitserveError | None]()  # None marks the end.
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


class _PromptBatch:
    """Any number of prompts, split into requests that stay within the gateway's limit on choices.

    The prompts are sent sorted, so that those with a prefix in common run together.
    """

    def __init__(self, prompt_or_prompts: Any, n: int, options: Mapping[str, Any]) -> None:
        if not hasattr(n, "__index__"):
            raise TypeError(f"n is a count, not {n!r}: give options as keywords, like max_tokens=8")
        prompts, was_list = _as_prompt_list(prompt_or_prompts)
        self._n = n
        self._returns_list = was_list or n > 1
        order = sorted(range(len(prompts)), key=lambda index: repr(prompts[index]))
        prompts_per_request = max(1, MAX_CHOICES // max(1, n))
        # For each request, the positions of its prompts in the caller's list.
        self._prompt_indices = [
            order[start : start + prompts_per_request]
            for start in range(0, len(order), prompts_per_request)
        ]
        self.requests = [
            write_request([prompts[index] for index in indices], {**options, "n": n})
            for indices in self._prompt_indices
        ]

    def result(self, replies: list[list[Chunk]]) -> Completion | list[Completion]:
        """Join each request's chunks into completions, in the order of the caller's prompts."""
        completions = []
        for indices, chunks in zip(self._prompt_indices, replies, strict=True):
            for completion in collect(chunks):
                position, sample = divmod(completion.choice, self._n)
                choice = indices[position] * self._n + sample
                completions.append(replace(completion, choice=choice))
        completions.sort(key=lambda completion: completion.choice)
        return completions if self._returns_list else completions[0]


def _as_prompt_list(prompt_or_prompts: Any) -> tuple[list[Any], bool]:
    """Return a list of prompts, and whether the caller gave a list of them rather than one."""
    if isinstance(prompt_or_prompts, str | bytes | Mapping):
        return [prompt_or_prompts], False
    items = list(prompt_or_prompts)
    if items and isinstance(items[0], Mapping | Integral):  # One prompt, of messages or token ids.
        return [items], False
    return items, True


def _check_conversations(messages: object) -> None:
    """Refuse text and token ids, which `generate` would take without the chat template."""
    if (
        isinstance(messages, str)
        or not isinstance(messages, Sequence)
        or any(isinstance(item, str | int) for item in messages)
    ):
        raise TypeError("chat takes a list of messages, or a list of such lists")
