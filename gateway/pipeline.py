"""The one path behind every front door: a prompt and options in, pieces of text out."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import TypeAlias

from splitserve import naming
from splitserve.errors import InvalidRequestError
from splitserve.gateway.fleet import Fleet
from splitserve.gateway.options import Defaults, Options
from splitserve.gateway.text import TextStream
from splitserve.gateway.tokenizer import Tokenizer
from splitserve.request import Chunk, Finish, Request, Token


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, str]]


Prompt: TypeAlias = str | Chat | list[int]


@dataclass(frozen=True)
class Pipeline:
    model_name: str
    vocabulary: int
    tokenizer: Tokenizer
    defaults: Defaults
    fleet: Fleet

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
        tokens, limit = await self.tokenize(prompt), self.fleet.max_length
        if not tokens:
            raise InvalidRequestError("the prompt is empty", _field(prompt))
        room = limit - len(tokens)
        max_tokens = options.max_tokens or room
        if not 1 <= max_tokens <= room:
            asked = f" and max_tokens is {max_tokens}" if room > 0 else ""
            raise InvalidRequestError(
                f"the prompt has {len(tokens)} tokens{asked}, but the maximum context length here"
                f" is {limit} tokens for the prompt and its completion together",
                "max_tokens" if asked else _field(prompt),
            )
        params = self.defaults.resolve(options, max_tokens)
        request = Request(tuple(tokens), naming.namespace(options.cache_salt), params)
        return self._chunks(request, TextStream(options.stop))

    async def _chunks(self, request: Request, text: TextStream) -> AsyncGenerator[Chunk]:
        count = 0
        async with aclosing(self.fleet.generate(request)) as stream:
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


def _field(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"
