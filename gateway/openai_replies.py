"""Completions and errors in OpenAI's shapes."""

import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import asdict
from typing import Any, TypeAlias

import orjson

from splitserve.errors import SplitserveError
from splitserve.request import Chunk, Completion, Finish

Json: TypeAlias = dict[str, Any]


class TextReply:
    """A reply of `/v1/completions`."""

    _id_prefix, _whole_kind, _chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str) -> None:
        reply_id = f"{self._id_prefix}-{uuid.uuid4().hex}"
        self._head = {"id": reply_id, "created": int(time.time()), "model": model}

    def whole(self, completion: Completion) -> Json:
        finish = completion.finish
        choice = _choice(self._content(completion.text), finish)
        totals = {"usage": _usage(finish), "trace": asdict(finish.trace)}
        return {**self._head, "object": self._whole_kind, "choices": [choice], **totals}

    async def events(self, chunks: AsyncIterator[Chunk], with_usage: bool) -> AsyncGenerator[bytes]:
        """Server-sent events. The last chunk has the trace, and a failure is an error event."""
        head = {**self._head, "object": self._chunk_kind} | ({"usage": None} if with_usage else {})
        first = True
        try:
            async for chunk in chunks:
                finish = chunk.finish
                if not chunk.text and not finish:
                    continue
                choices = [_choice(self._delta(chunk.text, first), finish)]
                trace = {"trace": asdict(finish.trace)} if finish else {}
                yield _event({**head, "choices": choices, **trace})
                first = False
                if finish and with_usage:
                    yield _event({**head, "choices": [], "usage": _usage(finish), **trace})
        except SplitserveError as error:
            yield _event(error_body(error.http_status, str(error), error.field))
        yield b"data: [DONE]\n\n"

    def _content(self, text: str) -> Json:
        return {"text": text}

    def _delta(self, text: str, first: bool) -> Json:
        return {"text": text}


class ChatReply(TextReply):
    """A reply of `/v1/chat/completions`."""

    _id_prefix, _whole_kind, _chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def _delta(self, text: str, first: bool) -> Json:
        return {"delta": {"role": "assistant", "content": text} if first else {"content": text}}


def error_body(status: int, message: str, field: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": field, "code": None}}


def _choice(content: Json, finish: Finish | None) -> Json:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish and finish.reason}


def _usage(finish: Finish) -> Json:
    return {
        "prompt_tokens": finish.prompt_tokens,
        "completion_tokens": finish.completion_tokens,
        "total_tokens": finish.prompt_tokens + finish.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": finish.trace.cached},
    }


def _event(content: Json) -> bytes:
    return b"data: " + orjson.dumps(content) + b"\n\n"
