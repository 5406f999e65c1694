"""Requests to one server. Each ends as a `Reply` or a `Failure`, and none is retried."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

import aiohttp
import orjson

from splitserve.bench.load import Json
from splitserve.bench.stream import BadReplyError, Stream, error_message
from splitserve.bench.target import Target
from splitserve.errors import StartupError, first_line

SILENCE_S, CHECK_S = 600, 10
_HTTP_ERRORS = aiohttp.ClientError, OSError, UnicodeError  # The last is for a bad host name.


@dataclass(frozen=True)
class Reply:
    """Its times are seconds from when the request was due."""

    text: str
    times: list[float]
    total_s: float
    prompt_tokens: int
    tokens: int


@dataclass(frozen=True)
class Failure:
    cause: str
    detail: str


@dataclass(frozen=True)
class Connection:
    target: Target
    http: aiohttp.ClientSession

    async def ask(
        self, messages: list[Json], tokens: int, schema: Json | None, due: float
    ) -> Reply | Failure:
        stream = Stream()
        try:
            await self._read(_body(self.target.model, messages, tokens, schema), stream)
            total_s = time.perf_counter() - due
            stream.check(tokens, schema)
        except (BadReplyError, *_HTTP_ERRORS) as error:
            return self._failure(error)
        # A token may have no text. Then the end of the reply is the first sign of it.
        times = [each - due for each in stream.times] or [total_s]
        prompt, completion = stream.usage.get("prompt_tokens"), stream.usage["completion_tokens"]
        prompt = prompt if isinstance(prompt, int) else 0
        return Reply("".join(stream.pieces), times, total_s, prompt, completion)

    async def warm_up(self) -> Reply | Failure:
        hello = [{"role": "user", "content": "Hello."}]
        return await self.ask(hello, 4, None, time.perf_counter())

    async def first_model(self) -> str | Failure:
        url = f"{self.target.url}/models"
        try:
            async with asyncio.timeout(CHECK_S), self.http.get(url, allow_redirects=False) as reply:
                await _check_status(reply)
                return str(orjson.loads(await reply.read())["data"][0]["id"])
        except (BadReplyError, *_HTTP_ERRORS) as error:
            return self._failure(error)
        except (ValueError, LookupError, TypeError):
            return Failure("no model is listed", "give --model")

    async def _read(self, body: bytes, stream: Stream) -> None:
        url = f"{self.target.url}/chat/completions"
        async with self.http.post(url, data=body, allow_redirects=False) as reply:
            await _check_status(reply)
            async for data in reply.content.iter_any():
                stream.feed(data, time.perf_counter())
        stream.feed(b"\n", time.perf_counter())

    def _failure(self, error: Exception) -> Failure:
        if isinstance(error, BadReplyError):
            cause, detail = error.cause, error.detail
        elif isinstance(error, TimeoutError):
            cause, detail = "timeout", "the server is silent"
        elif isinstance(error, aiohttp.ClientConnectorError):
            cause, detail = "cannot connect", first_line(error.os_error)
        else:
            cause, detail = "broken stream", first_line(error)
        if self.target.key:  # Some servers quote a key that they refuse.
            detail = detail.replace(self.target.key, "[key]")
        printable = "".join(each if each.isprintable() else " " for each in detail[:200])
        return Failure(cause, " ".join(printable.split()))


@contextlib.asynccontextmanager
async def connect(target: Target) -> AsyncIterator[Connection]:
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    if target.key:
        headers["Authorization"] = f"Bearer {target.key}"
    # A limit would queue arrivals here. Servers close idle connections after about 5 s, and
    # reusing one at that moment would look like their failure.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    timeout = aiohttp.ClientTimeout(sock_connect=60, sock_read=SILENCE_S)
    async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=timeout) as http:
        yield Connection(target, http)


async def checked(target: Target) -> Target:
    """With its model's name, once it has answered a request."""
    if not target.model:
        async with connect(target) as connection:
            model = await connection.first_model()
        if isinstance(model, Failure):
            raise _refusal(f"{target.url}/models", model)
        target = replace(target, model=model)
    async with connect(target) as connection:
        outcome = await connection.warm_up()
    if isinstance(outcome, Failure):
        raise _refusal(f"{target.url}/chat/completions", outcome)
    return target


def _refusal(url: str, failure: Failure) -> StartupError:
    hint = " (see --api-key)" if failure.cause in ("HTTP 401", "HTTP 403") else ""
    return StartupError(f"{url}: {failure.cause}: {failure.detail}{hint}")


def _body(model: str | None, messages: list[Json], tokens: int, schema: Json | None) -> bytes:
    body: Json = {
        "model": model,
        "messages": messages,
        "max_tokens": tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if schema:
        named = {"name": "report", "schema": schema}
        body["response_format"] = {"type": "json_schema", "json_schema": named}
    else:
        body["ignore_eos"] = True
    return orjson.dumps(body)


async def _check_status(reply: aiohttp.ClientResponse) -> None:
    if reply.status == 200:
        return
    detail = reply.reason or ""
    with contextlib.suppress(ValueError, AttributeError, *_HTTP_ERRORS):
        detail = error_message(orjson.loads(await reply.read()))
    raise BadReplyError(f"HTTP {reply.status}", detail)
