"""The one path behind every front door: a prompt and options in, pieces of text out."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import TypeAlias

from splitserve import naming
from splitserve.errors import InvalidRequestError
from splitserve.gateway.dispatch import Dispatcher
from splitserve.gateway.fleet import Fleet
from splitserve.gateway.options import Defaults, Options
from splitserve.gateway.text import TextStream
from splitserve.gateway.tokenizer import IdsOnly, Tokenizer
from splitserve.request import Chunk, Finish, Request, Token


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, str]]


Prompt: TypeAlias = str | Chat | list[int]


@dataclass(frozen=True)
class Pipeline:
    model_name: str
    vocabulary: int
    tokenizer: Tokenizer | IdsOnly
    defaults: Defaults
    fleet: Fleet
    dispatcher: Dispatcher

    async def tokenize(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, list):
            tokens = prompt
        elif isinstance(prompt, Chat):
            # In a thread, so that a long prompt does not hold up others' streams.
            tokens = await asyncio.to_thread(self.tokenizer.encode_chat, prompt.messages)
        else:
            tokens = await asyncio.to_thread(self.tokenizer.encode, prompt)
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocabulary:
            message = f"the prompt has a token id outside 0 to {self.vocabulary - 1}"
            raise InvalidRequestError(message, _field(prompt))
        return tokens

    async def start(self, prompt: Prompt, options: Options) -> AsyncGenerator[Chunk]:
        """Raises whatever can be known before the reply begins. Closing the result cancels it."""
        limit = self.fleet.max_length
        # Tokenizing megabytes takes seconds, so refuse what cannot fit by its size alone.
        if (size := _characters(prompt)) > limit * self.tokenizer.longest_token:
            raise _too_long(f"{size} characters", limit, _field(prompt))
        tokens = await self.tokenize(prompt)
        if not tokens:
            raise InvalidRequestError("the prompt is empty", _field(prompt))
        if len(tokens) >= limit:
            raise _too_long(f"{len(tokens)} tokens", limit, _field(prompt))
        max_tokens = options.max_tokens or limit - len(tokens)
        if len(tokens) + max_tokens > limit:
            raise _too_long(
                f"{len(tokens)} tokens and max_tokens is {max_tokens}", limit, "max_tokens"
            )
        params = self.defaults.resolve(options, max_tokens)
        request = Request(tuple(tokens), naming.namespace(options.cache_salt), params)
        return self._chunks(request, TextStream(options.stop))

    async def _chunks(self, request: Request, text: TextStream) -> AsyncGenerator[Chunk]:
        count = 0
        async with aclosing(self.dispatcher.generate(request)) as stream:
            async for arrived in stream:
                piece, tokens = self._read(arrived, text)
                count += len(tokens)
                reason = "stop" if text.stopped else tokens[-1].finish
                finish = reason and Finish(reason, len(request.prompt), count, tokens[-1].trace)
                ids, logprobs = zip(*((token.id, token.logprob) for token in tokens), strict=True)
                chunk = Chunk(piece, ids, logprobs, finish)
                if finish:
                    break
                yield chunk
        yield chunk  # After the worker has been told, however slowly the client reads.

    def _read(self, tokens: list[Token], text: TextStream) -> tuple[str, list[Token]]:
        """The new text, and the tokens up to a stop string."""
        piece = ""
        for index, token in enumerate(tokens):
            data = b"" if token.finish == "stop" else self.tokenizer.token_bytes(token.id)
            piece += text.feed(data, last=token.finish is not None)
            if text.stopped:
                return piece, tokens[: index + 1]
        return piece, tokens


def _too_long(size: str, limit: int, field: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"the prompt has {size}, but the maximum context length here is {limit} tokens for the"
        " prompt and its completion together",
        field,
    )


def _characters(prompt: Prompt) -> int:
    if isinstance(prompt, Chat):
        return sum(len(message["content"]) for message in prompt.messages)
    return len(prompt) if isinstance(prompt, str) else 0


def _field(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"
