"""Completions and errors in OpenAI's shapes."""

import time
import uuid
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from dataclasses import asdict
from typing import ClassVar

import orjson

from splitserve.errors import SplitserveError
from splitserve.gateway.api.openai import logprobs as openai_logprobs
from splitserve.gateway.api.openai.logprobs import Json, Spelling
from splitserve.gateway.api.openai.requests import ChatBody, CompletionBody
from splitserve.reply import Chunk, Completion, Finish, ToolCall
from splitserve.request import Trace

END_EVENT = b"data: [DONE]\n\n"


class Reply:
    """What the two kinds of reply have in common."""

    _id_prefix: ClassVar[str]
    _whole_kind: ClassVar[str]
    _chunk_kind: ClassVar[str]

    def __init__(self, model: str, body: ChatBody | CompletionBody, spelling: Spelling) -> None:
        reply_id = f"{self._id_prefix}-{uuid.uuid4().hex}"
        self._head = {"id": reply_id, "created": int(time.time()), "model": model}
        self._body, self._spelling = body, spelling
        self._with_logprobs = body.logprobs is not None and body.logprobs is not False
        self._older_calls = bool(getattr(body, "functions", ()))
        self._begun: set[int] = set()
        self._characters: Counter[int] = Counter()

    def whole(self, completions: Sequence[Completion]) -> bytes:
        choices = [self._choice(each, self._content(each)) for each in completions]
        totals = self._totals({each.choice: each.finish for each in completions})
        return orjson.dumps(self._head | {"object": self._whole_kind, "choices": choices} | totals)

    async def events(self, chunks: AsyncIterator[Chunk]) -> AsyncGenerator[bytes]:
        """Server-sent events. The last chunk has the trace, and a failure is an error event."""
        with_usage = self._body.stream_options.include_usage
        head = {**self._head, "object": self._chunk_kind} | ({"usage": None} if with_usage else {})
        finishes: dict[int, Finish] = {}
        expected = len(self._body.prompts) * self._body.n
        try:
            async for chunk in chunks:
                news = chunk.text or chunk.reasoning or chunk.tool_calls or chunk.echo
                if not (news or chunk.finish or self._with_logprobs):
                    continue
                own = head | {"choices": [self._choice(chunk, self._delta(chunk))]}
                self._begun.add(chunk.choice)
                if chunk.finish:
                    finishes[chunk.choice] = chunk.finish
                if len(finishes) == expected:
                    own["trace"] = self._totals(finishes)["trace"]
                yield event(own)
            if with_usage:
                yield event(head | {"choices": []} | self._totals(finishes))
        except SplitserveError as error:
            yield event(error_body(error.http_status, str(error), error.field))
        yield END_EVENT

    def _choice(self, part: Chunk | Completion, content: Json) -> Json:
        logprobs = self._logprobs(part) if self._with_logprobs else None
        reason: str | None = part.finish.reason if part.finish else None
        if reason == "tool_calls" and self._older_calls:
            reason = "function_call"
        return {"index": part.choice, **content, "logprobs": logprobs, "finish_reason": reason}

    def _totals(self, finishes: Mapping[int, Finish]) -> Json:
        """A prompt counts once, however many choices it has. Times are the slowest choice's."""
        firsts = [finish for choice, finish in finishes.items() if choice % self._body.n == 0]
        prompt = sum(finish.prompt_tokens for finish in firsts)
        completion = sum(finish.completion_tokens for finish in finishes.values())
        traces = [finish.trace for finish in finishes.values()]
        cached = sum(finish.trace.cached for finish in firsts)
        counts = {"cached": cached, "computed": prompt - cached}
        for name in ("cached_host", "cached_storage"):
            counts[name] = sum(getattr(finish.trace, name) for finish in firsts)
        for name in ("transferred", "drafted", "accepted"):
            counts[name] = sum(getattr(trace, name) for trace in traces)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        return {"usage": usage, "trace": asdict(max(traces, key=_duration)) | counts}

    def _content(self, completion: Completion) -> Json:
        raise NotImplementedError

    def _delta(self, chunk: Chunk) -> Json:
        raise NotImplementedError

    def _logprobs(self, part: Chunk | Completion) -> Json:
        raise NotImplementedError


class TextReply(Reply):
    """A reply of `/v1/completions`."""

    _id_prefix, _whole_kind, _chunk_kind = "cmpl", "text_completion", "text_completion"

    def _content(self, completion: Chunk | Completion) -> Json:
        return {"text": (completion.echo.text if completion.echo else "") + completion.text}

    def _delta(self, chunk: Chunk) -> Json:
        return self._content(chunk)

    def _logprobs(self, part: Chunk | Completion) -> Json:
        tokens, offsets = part.tokens, []
        if echo := part.echo:
            tokens = echo.tokens + tokens
            offsets = openai_logprobs.echo_offsets(echo, self._spelling)
            self._characters[part.choice] = len(echo.text)
        for token in part.tokens:
            offsets.append(self._characters[part.choice])
            self._characters[part.choice] += openai_logprobs.characters(token.data)
        return openai_logprobs.for_text(tokens, offsets, self._spelling)


class ChatReply(Reply):
    """A reply of `/v1/chat/completions`."""

    _id_prefix, _whole_kind, _chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, completion: Completion) -> Json:
        text = completion.text or (None if completion.tool_calls else "")
        extras = self._extras(completion, [_call(call) for call in completion.tool_calls])
        return {"message": {"role": "assistant", "content": text, **extras}}

    def _delta(self, chunk: Chunk) -> Json:
        calls = [{"index": call.index, **_call(call)} for call in chunk.tool_calls]
        opening = {} if chunk.choice in self._begun else {"role": "assistant"}
        # A reply that turns out to be only calls must join to no content at all.
        text = {"content": chunk.text} if chunk.text or not getattr(self._body, "tools", ()) else {}
        return {"delta": opening | text | self._extras(chunk, calls)}

    def _extras(self, part: Chunk | Completion, calls: list[Json]) -> Json:
        extras: Json = {"reasoning_content": part.reasoning} if part.reasoning else {}
        if calls and self._older_calls:
            return extras | {"function_call": calls[0]["function"]}
        return extras | ({"tool_calls": calls} if calls else {})

    def _logprobs(self, part: Chunk | Completion) -> Json:
        return openai_logprobs.for_chat(part.tokens, self._spelling)


def error_body(status: int, message: str, field: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status)
    return {"error": {"message": message, "type": kind, "param": field, "code": code}}


def _call(call: ToolCall) -> Json:
    if not call.id:
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _duration(trace: Trace) -> float:
    return trace.queue_ms + trace.prefill_ms + trace.transfer_ms + trace.decode_ms


def event(content: Json) -> bytes:
    return b"data: " + orjson.dumps(content) + b"\n\n"
