"""Reads a streamed chat completion, and judges it."""

from dataclasses import dataclass, field

import orjson

from splitserve.bench.load import Json


class BadReplyError(Exception):
    """`cause` is the same for all failures of a kind, so that they can be counted."""

    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(cause, detail)
        self.cause, self.detail = cause, detail


@dataclass
class Stream:
    times: list[float] = field(default_factory=list)  # of each event with text
    pieces: list[str] = field(default_factory=list)
    usage: Json = field(default_factory=dict)
    done: bool = False
    _rest: bytes = b""

    def feed(self, data: bytes, now: float) -> None:
        """This runs for every token, on cores that the server may need."""
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:"):
                continue
            try:
                self._take(orjson.loads(line[5:]), now)
            except (ValueError, AttributeError, TypeError):
                if line[5:].strip() != b"[DONE]":
                    raise BadReplyError("malformed event", line.decode(errors="replace")) from None
                self.done = True

    def _take(self, event: Json, now: float) -> None:
        if event.get("error"):
            raise BadReplyError("error in the stream", error_message(event))
        self.usage |= event.get("usage") or {}
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            if piece := delta.get("content"):
                self.pieces.append("" + piece)  # Refuses what is not text.
            if piece or delta.get("reasoning_content") or delta.get("reasoning"):
                self.times.append(now)

    def check(self, tokens: int, schema: Json | None) -> None:
        counted = self.usage.get("completion_tokens")
        if not isinstance(counted, int):
            if self.done:
                raise BadReplyError("no usage", "the server ignores stream_options.include_usage")
            raise BadReplyError("broken stream", "it ended with no usage and no [DONE]")
        if schema:
            _check_json("".join(self.pieces), schema)
        elif counted != tokens:
            detail = f"asked for {tokens} tokens with ignore_eos, and got {counted}"
            raise BadReplyError("wrong length", detail)


def error_message(body: Json) -> str:
    error = body.get("error") or body
    return str(error.get("message", error) if isinstance(error, dict) else error)


def _check_json(text: str, schema: Json) -> None:
    """Enough for the workloads' schema: exactly these keys, each an enum or a boolean."""
    try:
        value = orjson.loads(text)
    except ValueError:
        raise BadReplyError("invalid JSON", repr(text)) from None
    fields = schema["properties"]
    if not isinstance(value, dict) or value.keys() != fields.keys():
        raise BadReplyError("JSON outside the schema", f"the wrong keys in {text}")
    for name, rule in fields.items():
        if not (value[name] in rule["enum"] if "enum" in rule else isinstance(value[name], bool)):
            raise BadReplyError("JSON outside the schema", f"{name} is {value[name]!r}")
