"""Writes completions and chat completions in OpenAI's shapes, streamed or whole."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from dataclasses import asdict
from typing import ClassVar

import orjson

from splitserve.errors import SplitserveError
from splitserve.gateway.api.http.body import Json
from splitserve.gateway.api.http.generation import DONE_EVENT, data_event, error_event
from splitserve.gateway.api.openai import logprobs
from splitserve.gateway.api.openai.logprobs import Spelling
from splitserve.gateway.api.openai.requests import GenerationBody
from splitserve.reply import Chunk, Completion, Finish, ToolCall
from splitserve.request import Trace


class OpenAIWriter(ABC):
    """Writes one reply. A subclass gives the content and the logprobs of a choice."""

    _id_prefix: ClassVar[str]
    _whole_object: ClassVar[str]  # the `object` field of a reply that is not streamed
    _chunk_object: ClassVar[str]  # the `object` field of each event

    def __init__(self, model_name: str, body: GenerationBody, spelling: Spelling) -> None:
        reply_id = f"{self._id_prefix}-{uuid.uuid4().hex}"
        self._header = {"id": reply_id, "created": int(time.time()), "model": model_name}
        self._body = body
        self._spelling = spelling
        self._wants_logprobs = body.wants_logprobs
        self._has_tools = bool(getattr(body, "tools", ()))
        # A request with OpenAI's legacy `functions` gets the legacy `function_call` back.
        self._uses_legacy_functions = bool(getattr(body, "functions", ()))
        self._started_choices: set[int] = set()  # those that have had an event
        self._text_lengths: Counter[int] = Counter()  # by choice, for the offsets of logprobs

    def write_whole(self, completions: Sequence[Completion]) -> bytes:
        """Return the JSON of a reply that is not streamed."""
        choices = [
            self._choice(completion, self._content(completion)) for completion in completions
        ]
        finishes = {completion.choice: completion.finish for completion in completions}
        reply = self._header | {"object": self._whole_object, "choices": choices}
        return orjson.dumps(reply | self._usage_and_trace(finishes))

    async def write_events(self, chunks: AsyncIterator[Chunk]) -> AsyncGenerator[bytes]:
        """Yield the server-sent events of a streamed reply.

        The event that ends the last unfinished choice also carries the reply's `trace`.
        """
        include_usage = self._body.stream_options.include_usage
        header: Json = {**self._header, "object": self._chunk_object}
        if include_usage:
            header["usage"] = None
        finishes: dict[int, Finish] = {}
        num_choices = len(self._body.prompts) * self._body.n
        try:
            async for chunk in chunks:
                has_content = chunk.text or chunk.reasoning or chunk.tool_calls or chunk.echo
                if not (has_content or chunk.finish or self._wants_logprobs):
                    continue
                event = header | {"choices": [self._choice(chunk, self._delta(chunk))]}
                self._started_choices.add(chunk.choice)
                if chunk.finish:
                    finishes[chunk.choice] = chunk.finish
                if len(finishes) == num_choices:
                    event["trace"] = self._usage_and_trace(finishes)["trace"]
                yield data_event(event)
            if include_usage:
                yield data_event(header | {"choices": []} | self._usage_and_trace(finishes))
        except SplitserveError as error:
            yield error_event(error)
        yield DONE_EVENT

    def _choice(self, output: Chunk | Completion, content: Json) -> Json:
        """Return an entry of `choices`."""
        scores = self._logprobs(output) if self._wants_logprobs else None
        reason: str | None = output.finish.reason if output.finish else None
        if reason == "tool_calls" and self._uses_legacy_functions:
            reason = "function_call"
        return {"index": output.choice, **content, "logprobs": scores, "finish_reason": reason}

    def _usage_and_trace(self, finishes: Mapping[int, Finish]) -> Json:
        """Return the reply's `usage` and `trace`, given the `Finish` of each choice by its index.

        A prompt's tokens count once, however many choices it has. Times are the slowest choice's.
        """
        per_prompt = [finish for choice, finish in finishes.items() if choice % self._body.n == 0]
        num_prompt_tokens = sum(finish.prompt_tokens for finish in per_prompt)
        num_cached_tokens = sum(finish.trace.cached for finish in per_prompt)
        num_completion_tokens = sum(finish.completion_tokens for finish in finishes.values())
        usage = {
            "prompt_tokens": num_prompt_tokens,
            "completion_tokens": num_completion_tokens,
            "total_tokens": num_prompt_tokens + num_completion_tokens,
            "prompt_tokens_details": {"cached_tokens": num_cached_tokens},
        }
        traces = [finish.trace for finish in finishes.values()]
        counts = {
            "cached": num_cached_tokens,
            "computed": num_prompt_tokens - num_cached_tokens,
            "cached_host": sum(finish.trace.cached_host for finish in per_prompt),
            "cached_storage": sum(finish.trace.cached_storage for finish in per_prompt),
            "transferred": sum(trace.transferred for trace in traces),
            "drafted": sum(trace.drafted for trace in traces),
            "accepted": sum(trace.accepted for trace in traces),
        }
        slowest = max(traces, key=_duration_ms)
        return {"usage": usage, "trace": asdict(slowest) | counts}

    @abstractmethod
    def _content(self, completion: Completion) -> Json:
        """Return the fields that hold a whole choice's output."""

    @abstractmethod
    def _delta(self, chunk: Chunk) -> Json:
        """Return the fields that hold a streamed chunk's output."""

    @abstractmethod
    def _logprobs(self, output: Chunk | Completion) -> Json:
        """Return a choice's `logprobs` for these tokens."""


class TextWriter(OpenAIWriter):
    """Writes a reply of `/v1/completions`."""

    _id_prefix = "cmpl"
    _whole_object = "text_completion"
    _chunk_object = "text_completion"

    def _content(self, completion: Chunk | Completion) -> Json:
        echoed = completion.echo.text if completion.echo else ""
        return {"text": echoed + completion.text}

    def _delta(self, chunk: Chunk) -> Json:
        return self._content(chunk)

    def _logprobs(self, output: Chunk | Completion) -> Json:
        tokens = output.tokens
        offsets = []
        if echo := output.echo:
            tokens = echo.tokens + tokens
            offsets = logprobs.echo_offsets(echo, self._spelling)
            self._text_lengths[output.choice] = len(echo.text)
        for token in output.tokens:
            offsets.append(self._text_lengths[output.choice])
            self._text_lengths[output.choice] += logprobs.count_characters(token.data)
        return logprobs.for_text(tokens, offsets, self._spelling)


class ChatWriter(OpenAIWriter):
    """Writes a reply of `/v1/chat/completions`."""

    _id_prefix = "chatcmpl"
    _whole_object = "chat.completion"
    _chunk_object = "chat.completion.chunk"

    def _content(self, completion: Completion) -> Json:
        is_only_calls = completion.tool_calls and not completion.text
        message: Json = {"role": "assistant", "content": None if is_only_calls else completion.text}
        calls = [_write_call(call) for call in completion.tool_calls]
        self._add_reasoning_and_calls(message, completion.reasoning, calls)
        return {"message": message}

    def _delta(self, chunk: Chunk) -> Json:
        delta: Json = {}
        if chunk.choice not in self._started_choices:
            delta["role"] = "assistant"
        # If the reply turns out to be only calls, its deltas must join to no content at all.
        if chunk.text or not self._has_tools:
            delta["content"] = chunk.text
        calls = [{"index": call.index, **_write_call(call)} for call in chunk.tool_calls]
        self._add_reasoning_and_calls(delta, chunk.reasoning, calls)
        return {"delta": delta}

    def _add_reasoning_and_calls(self, message: Json, reasoning: str, calls: list[Json]) -> None:
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls and self._uses_legacy_functions:
            message["function_call"] = calls[0]["function"]
        elif calls:
            message["tool_calls"] = calls

    def _logprobs(self, output: Chunk | Completion) -> Json:
        return logprobs.for_chat(output.tokens, self._spelling)


def _write_call(call: ToolCall) -> Json:
    if not call.id:  # This is a later piece of a streamed call.
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _duration_ms(trace: Trace) -> float:
    return trace.queue_ms + trace.prefill_ms + trace.transfer_ms + trace.decode_ms
