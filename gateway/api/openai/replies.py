"""Writes completions and chat completions in OpenAI's shapes, streamed or whole."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import ClassVar

from splitserve.errors import SplitserveError
from splitserve.gateway.api.http.body import Json
from splitserve.gateway.api.http.json_pieces import JsonArray, JsonString
from splitserve.gateway.api.http.responses import Event, closing_events
from splitserve.gateway.api.openai.logprobs import ChatLogprobs, Spelling, TextLogprobs
from splitserve.gateway.api.openai.prompt_details import write_prompt_logprobs, write_token_ids
from splitserve.gateway.api.openai.requests import GenerationBody
from splitserve.gateway.api.request_context import reply_id
from splitserve.gateway.preprocess.preprocessor import TokenizedPrompt
from splitserve.reply import Chunk, Finish, ToolCall
from splitserve.request import Trace


@dataclass
class _WholeChoice:
    """All the output that one choice has had, for a reply that is not streamed."""

    text: JsonString = field(default_factory=JsonString)
    reasoning: JsonString = field(default_factory=JsonString)
    calls: list[Json] = field(default_factory=list)

    def add(self, chunk: Chunk) -> None:
        self.text.append(_text_of(chunk))
        self.reasoning.append(chunk.reasoning)
        for piece in chunk.tool_calls:
            if piece.id:
                self.calls.append(_write_call(piece, JsonString()))
            self.calls[piece.index]["function"]["arguments"].append(piece.arguments)


class OpenAIWriter(ABC):
    """Writes one reply. A subclass gives the shape of a choice."""

    _id_prefix: ClassVar[str]
    _whole_object: ClassVar[str]  # the `object` field of a reply that is not streamed
    _chunk_object: ClassVar[str]  # the `object` field of each event
    _logprobs_class: ClassVar[type[ChatLogprobs | TextLogprobs]]

    def __init__(self, model_name: str, body: GenerationBody, spelling: Spelling) -> None:
        self._header = {
            "id": reply_id(self._id_prefix),
            "created": int(time.time()),
            "model": model_name,
        }
        self._body = body
        self._spelling = spelling
        self._wants_logprobs = body.wants_logprobs
        self._has_tools = bool(getattr(body, "tools", ()))
        # A request with OpenAI's legacy `functions` gets the legacy `function_call` back.
        self._uses_legacy_functions = bool(getattr(body, "functions", ()))
        self._started_choices: set[int] = set()  # those that have had an event
        self._num_choices = len(body.prompts) * body.n
        self._num_prompt_tokens = 0
        self._num_output_tokens = 0
        # The rest are by the choice's index.
        self._wholes: defaultdict[int, _WholeChoice] = defaultdict(_WholeChoice)
        self._logprobs: defaultdict[int, ChatLogprobs | TextLogprobs] = defaultdict(
            partial(self._logprobs_class, spelling)
        )
        self._finishes: dict[int, Finish] = {}
        self._token_ids: defaultdict[int, JsonArray] = defaultdict(JsonArray)
        self._prompt_details: defaultdict[int, Json] = defaultdict(dict)  # until they are written

    def note_prompts(self, prompts: list[TokenizedPrompt]) -> None:
        """Take what the reply may have to say of its prompts before any choice has finished."""
        n = self._body.n
        for index, prompt in enumerate(prompts):
            token_ids = prompt.requests[0].prompt
            self._num_prompt_tokens += len(token_ids)
            if self._body.return_token_ids:
                for choice in range(index * n, (index + 1) * n):
                    self._prompt_details[choice]["prompt_token_ids"] = write_token_ids(token_ids)

    def add(self, chunk: Chunk) -> None:
        """Take in the next chunk of a reply that is not streamed."""
        self._wholes[chunk.choice].add(self._record(chunk))

    def write_whole(self) -> Json:
        """Return the JSON of all the chunks that have been added."""
        choices = [
            self._choice(index, self._content(self._wholes[index]))
            for index in sorted(self._wholes)
        ]
        reply = self._header | {"object": self._whole_object} | self._with_details(choices)
        return reply | self._usage_and_trace()

    def write_events(self, chunk: Chunk) -> list[Event]:
        """Return the event for a chunk. The one that ends the last choice also has the `trace`."""
        chunk = self._record(chunk)
        has_content = chunk.text or chunk.reasoning or chunk.tool_calls or chunk.echo
        lists_tokens = self._wants_logprobs or self._body.return_token_ids
        if not (has_content or chunk.finish or lists_tokens):
            return []
        event = self._event([self._choice(chunk.choice, self._delta(chunk))])
        self._started_choices.add(chunk.choice)
        if len(self._finishes) == self._num_choices:
            event["trace"] = self._usage_and_trace()["trace"]
        return [Event(event)]

    def write_last_events(self, error: SplitserveError | None) -> list[Event]:
        """Return the event with the token counts, if the request asks for it, and the end."""
        if error or not self._body.stream_options.include_usage:
            return closing_events(error)
        return [Event(self._event([]) | self._usage_and_trace()), *closing_events(None)]

    def _record(self, chunk: Chunk) -> Chunk:
        """Note all of a chunk but its content. Return it, with its echo only if that is shown."""
        body = self._body
        if chunk.echo and body.prompt_logprobs is not None:
            logprobs = write_prompt_logprobs(chunk.echo, self._spelling)
            self._prompt_details[chunk.choice]["prompt_logprobs"] = logprobs
        if chunk.echo and not body.echo:
            chunk = replace(chunk, echo=None)
        self._num_output_tokens += len(chunk.tokens)
        if self._wants_logprobs:
            self._logprobs[chunk.choice].add(chunk)
        if body.return_token_ids:
            self._token_ids[chunk.choice].extend(chunk.token_ids)
        if chunk.finish:
            self._finishes[chunk.choice] = chunk.finish
        return chunk

    def _event(self, choices: list[Json]) -> Json:
        event: Json = {**self._header, "object": self._chunk_object}
        options = self._body.stream_options
        if options.include_usage:
            counts = _token_counts(self._num_prompt_tokens, self._num_output_tokens)
            event["usage"] = counts if options.continuous_usage_stats else None
        return event | self._with_details(choices)

    def _with_details(self, choices: list[Json]) -> Json:
        """Return the field `choices`, with the details of their prompts that are yet to be sent."""
        for choice in choices:
            choice |= self._prompt_details.pop(choice["index"], {})
        return {"choices": choices}

    def _choice(self, index: int, content: Json) -> Json:
        """Return an entry of `choices`, with the logprobs that have come since the last one."""
        scores = self._logprobs[index].take() if self._wants_logprobs else None
        finish = self._finishes.get(index)
        reason: str | None = finish.reason if finish else None
        if reason == "tool_calls" and self._uses_legacy_functions:
            reason = "function_call"
        choice = {"index": index, **content, "logprobs": scores, "finish_reason": reason}
        if self._body.return_token_ids:
            choice["token_ids"] = self._token_ids.pop(index, [])
        return choice

    def _usage_and_trace(self) -> Json:
        """Return the `usage` and the `trace` of a reply whose choices have all finished.

        A prompt's tokens count once, however many choices it has. Times are the slowest choice's.
        """
        finishes = self._finishes
        per_prompt = [finish for choice, finish in finishes.items() if choice % self._body.n == 0]
        num_prompt_tokens = sum(finish.prompt_tokens for finish in per_prompt)
        num_cached_tokens = sum(finish.trace.cached for finish in per_prompt)
        num_completion_tokens = sum(finish.completion_tokens for finish in finishes.values())
        usage = _token_counts(num_prompt_tokens, num_completion_tokens)
        usage["prompt_tokens_details"] = {"cached_tokens": num_cached_tokens}
        if num_image_tokens := sum(finish.trace.image_tokens for finish in per_prompt):
            usage["prompt_tokens_details"]["image_tokens"] = num_image_tokens
        traces = [finish.trace for finish in finishes.values()]
        counts = {
            "cached": num_cached_tokens,
            "computed": num_prompt_tokens - num_cached_tokens,
            "cached_host": sum(finish.trace.cached_host for finish in per_prompt),
            "cached_storage": sum(finish.trace.cached_storage for finish in per_prompt),
            "recomputed": sum(finish.trace.recomputed for finish in per_prompt),
            "image_tokens": num_image_tokens,
            "transferred": sum(trace.transferred for trace in traces),
            "drafted": sum(trace.drafted for trace in traces),
            "accepted": sum(trace.accepted for trace in traces),
        }
        slowest = max(traces, key=_duration_ms)
        return {"usage": usage, "trace": asdict(slowest) | counts}

    @abstractmethod
    def _content(self, whole: _WholeChoice) -> Json:
        """Return the fields that hold a whole choice's output."""

    @abstractmethod
    def _delta(self, chunk: Chunk) -> Json:
        """Return the fields that hold a streamed chunk's output."""


class TextWriter(OpenAIWriter):
    """Writes a reply of `/v1/completions`."""

    _id_prefix = "cmpl-"
    _whole_object = "text_completion"
    _chunk_object = "text_completion"
    _logprobs_class = TextLogprobs

    def _content(self, whole: _WholeChoice) -> Json:
        return {"text": whole.text}

    def _delta(self, chunk: Chunk) -> Json:
        return {"text": _text_of(chunk)}


class ChatWriter(OpenAIWriter):
    """Writes a reply of `/v1/chat/completions`."""

    _id_prefix = "chatcmpl-"
    _whole_object = "chat.completion"
    _chunk_object = "chat.completion.chunk"
    _logprobs_class = ChatLogprobs

    def _content(self, whole: _WholeChoice) -> Json:
        is_only_calls = whole.calls and not whole.text
        message: Json = {"role": "assistant", "content": None if is_only_calls else whole.text}
        self._add_reasoning_and_calls(message, whole.reasoning, whole.calls)
        return {"message": message}

    def _delta(self, chunk: Chunk) -> Json:
        delta: Json = {}
        if chunk.choice not in self._started_choices:
            delta["role"] = "assistant"
        # If the reply turns out to be only calls, its deltas must join to no content at all.
        if chunk.text or not self._has_tools:
            delta["content"] = chunk.text
        calls = [
            {"index": call.index, **_write_call(call, call.arguments)} for call in chunk.tool_calls
        ]
        self._add_reasoning_and_calls(delta, chunk.reasoning, calls)
        return {"delta": delta}

    def _with_details(self, choices: list[Json]) -> Json:
        """Put the details beside `choices`, because a chat has only one prompt."""
        fields: Json = {"choices": choices}
        for choice in choices:
            fields |= self._prompt_details.pop(choice["index"], {})
        return fields

    def _add_reasoning_and_calls(
        self, message: Json, reasoning: str | JsonString, calls: list[Json]
    ) -> None:
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls and self._uses_legacy_functions:
            message["function_call"] = calls[0]["function"]
        elif calls:
            message["tool_calls"] = calls


def _token_counts(num_prompt_tokens: int, num_completion_tokens: int) -> Json:
    return {
        "prompt_tokens": num_prompt_tokens,
        "completion_tokens": num_completion_tokens,
        "total_tokens": num_prompt_tokens + num_completion_tokens,
    }


def _text_of(chunk: Chunk) -> str:
    return chunk.echo.text + chunk.text if chunk.echo else chunk.text


def _write_call(call: ToolCall, arguments: str | JsonString) -> Json:
    if not call.id:  # This is a later piece of a streamed call.
        return {"function": {"arguments": arguments}}
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _duration_ms(trace: Trace) -> float:
    return trace.queue_ms + trace.prefill_ms + trace.transfer_ms + trace.decode_ms
