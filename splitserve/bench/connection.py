"""Sends requests to one server. Each ends as a `Reply` or a `Failure`, and none is retried."""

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

SILENCE_S = 600  # A reply that sends nothing for this long has failed.
_LIST_MODELS_S = 10
_MAX_DETAIL_LENGTH = 200
_HTTP_ERRORS = aiohttp.ClientError, OSError, UnicodeError  # The last is for a bad host name.


@dataclass(frozen=True)
class Reply:
    """A request that succeeded. Its times are in seconds from when it was due to be sent."""

    text: str
    times: list[float]  # when each event with text arrived
    total_s: float
    prompt_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class Failure:
    """A request that failed. Failures of one kind have the same `cause`."""

    cause: str
    detail: str
    http_status: int | None = None


@dataclass(frozen=True)
class Connection:
    """An HTTP session with one server."""

    target: Target
    http: aiohttp.ClientSession

    async def chat(
        self, messages: list[Json], *, max_tokens: int, schema: Json | None, due: float
    ) -> Reply | Failure:
        """Send one streamed chat request, and time the reply.

        Times count from `due`, the `time.perf_counter()` at which the request was meant to be sent.
        """
        stream = Stream()
        try:
            body = _chat_body(self.target.model, messages, max_tokens=max_tokens, schema=schema)
            await self._read_stream(body, stream)
            total_s = time.perf_counter() - due
            stream.check(max_tokens, schema)
        except (BadReplyError, *_HTTP_ERRORS) as error:
            return self._failure(error)
        # A token may have no text. Then the end of the reply is the first sign of it.
        times = [arrival - due for arrival in stream.times] or [total_s]
        prompt_tokens = stream.usage.get("prompt_tokens")
        return Reply(
            text="".join(stream.pieces),
            times=times,
            total_s=total_s,
            prompt_tokens=prompt_tokens if isinstance(prompt_tokens, int) else 0,
            output_tokens=stream.usage["completion_tokens"],
        )

    async def warm_up(self) -> Reply | Failure:
        """Send one short request."""
        hello = [{"role": "user", "content": "Hello."}]
        return await self.chat(hello, max_tokens=4, schema=None, due=time.perf_counter())

    async def first_model(self) -> str | Failure:
        """Return the name of the first model that the server lists."""
        url = f"{self.target.url}/models"
        try:
            async with (
                asyncio.timeout(_LIST_MODELS_S),
                self.http.get(url, allow_redirects=False) as reply,
            ):
                await _check_status(reply)
                return str(orjson.loads(await reply.read())["data"][0]["id"])
        except (BadReplyError, *_HTTP_ERRORS) as error:
            return self._failure(error)
        except (ValueError, LookupError, TypeError):
            return Failure("no model is listed", "give --model")

    async def _read_stream(self, body: bytes, stream: Stream) -> None:
        url = f"{self.target.url}/chat/completions"
        async with self.http.post(url, data=body, allow_redirects=False) as reply:
            await _check_status(reply)
            async for data in reply.content.iter_any():
                stream.feed(data, time.perf_counter())
        stream.feed(b"\n", time.perf_counter())  # The last line may lack its newline.

    def _failure(self, error: Exception) -> Failure:
        """Describe an error in one short line that is safe to print."""
        failure = _classify(error)
        detail = failure.detail
        if self.target.key:  # Some servers quote a key that they refuse.
            detail = detail.replace(self.target.key, "[key]")
        detail = detail[:_MAX_DETAIL_LENGTH]
        printable = "".join(char if char.isprintable() else " " for char in detail)
        return replace(failure, detail=" ".join(printable.split()))


@contextlib.asynccontextmanager
async def connect(target: Target) -> AsyncIterator[Connection]:
    """Open a session with a server, with no limit on its connections."""
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    if target.key:
        headers["Authorization"] = f"Bearer {target.key}"
    # A limit would queue arrivals in the client. Servers close idle connections after about 5 s,
    # and reusing one at that moment would look like their failure.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    timeout = aiohttp.ClientTimeout(sock_connect=60, sock_read=SILENCE_S)
    async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=timeout) as http:
        yield Connection(target, http)


async def checked(target: Target) -> Target:
    """Check that a server answers a request, and return `target` with its model's name set."""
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


def _classify(error: Exception) -> Failure:
    if isinstance(error, BadReplyError):
        return Failure(error.cause, error.detail, error.http_status)
    if isinstance(error, TimeoutError):
        return Failure("timeout", "the server is silent")
    if isinstance(error, aiohttp.ClientConnectorError):
        return Failure("cannot connect", first_line(error.os_error))
    return Failure("broken stream", first_line(error))


def _refusal(url: str, failure: Failure) -> StartupError:
    hint = " (see --api-key)" if failure.http_status in (401, 403) else ""
    return StartupError(f"{url}: {failure.cause}: {failure.detail}{hint}")


def _chat_body(
    model: str | None, messages: list[Json], *, max_tokens: int, schema: Json | None
) -> bytes:
    body: Json = {
        "model": model,
        "messages": messages,
        "max_tokens": max_tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if schema:
        named_schema = {"name": "report", "schema": schema}
        body["response_format"] = {"type": "json_schema", "json_schema": named_schema}
    else:
        body["ignore_eos"] = True
    return orjson.dumps(body)


async def _check_status(reply: aiohttp.ClientResponse) -> None:
    """Raise BadReplyError, with the server's message if it has one, unless the status is 200."""
    if reply.status == 200:
        return
    detail = reply.reason or ""
    with contextlib.suppress(ValueError, AttributeError, *_HTTP_ERRORS):
        detail = error_message(orjson.loads(await reply.read()))
    raise BadReplyError(f"HTTP {reply.status}", detail, http_status=reply.status)
