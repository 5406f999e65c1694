"""Reads a streamed chat completion, and checks that it is what was asked for."""

from dataclasses import dataclass, field

import orjson

from splitserve.bench.load import Json


class BadReplyError(Exception):
    """A reply is an error, or is not what was asked for.

    `cause` is the same for all failures of a kind, so that they can be counted.
    """

    def __init__(self, cause: str, detail: str, http_status: int | None = None) -> None:
        super().__init__(cause, detail)
        self.cause = cause
        self.detail = detail
        self.http_status = http_status


@dataclass
class Stream:
    """What has arrived so far of a stream of server-sent events."""

    times: list[float] = field(default_factory=list)  # when each event with text arrived
    pieces: list[str] = field(default_factory=list)
    usage: Json = field(default_factory=dict)
    done: bool = False  # whether [DONE] has arrived
    _partial_line: bytes = b""

    def feed(self, data: bytes, now: float) -> None:
        """Take in bytes that arrived at `now`.

        This runs for every token, on cores that the server may need, so it does little.
        """
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:"):
                continue
            payload = line.removeprefix(b"data:")
            try:
                self._add_event(orjson.loads(payload), now)
            except (ValueError, AttributeError, TypeError):
                if payload.strip() != b"[DONE]":
                    raise BadReplyError("malformed event", line.decode(errors="replace")) from None
                self.done = True

    def _add_event(self, event: Json, now: float) -> None:
        if event.get("error"):
            raise BadReplyError("error in the stream", error_message(event))
        self.usage |= event.get("usage") or {}
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            if piece := delta.get("content"):
                self.pieces.append("" + piece)  # Raises TypeError if it is not text.
            if piece or delta.get("reasoning_content") or delta.get("reasoning"):
                self.times.append(now)

    def check(self, max_tokens: int, schema: Json | None) -> None:
        """Raise `BadReplyError` unless the finished reply is what was asked for.

        With a schema, the text must match it. Without one, there must be `max_tokens` tokens.
        """
        num_tokens = self.usage.get("completion_tokens")
        if not isinstance(num_tokens, int):
            if self.done:
                raise BadReplyError("no usage", "the server ignores stream_options.include_usage")
            raise BadReplyError("broken stream", "it ended with no usage and no [DONE]")
        if schema:
            _check_json("".join(self.pieces), schema)
        elif num_tokens != max_tokens:
            detail = f"asked for {max_tokens} tokens with ignore_eos, and got {num_tokens}"
            raise BadReplyError("wrong length", detail)


def error_message(body: Json) -> str:
    """Return the message in an error's body, whichever of the usual shapes it has."""
    error = body.get("error") or body
    return str(error.get("message", error) if isinstance(error, dict) else error)


def _check_json(text: str, schema: Json) -> None:
    """Check text against a schema like the workloads': fixed keys, each an enum or a boolean."""
    try:
        value = orjson.loads(text)
    except ValueError:
        raise BadReplyError("invalid JSON", repr(text)) from None
    fields = schema["properties"]
    if not isinstance(value, dict) or value.keys() != fields.keys():
        raise BadReplyError("JSON outside the schema", f"the wrong keys in {text}")
    for name, rule in fields.items():
        valid = value[name] in rule["enum"] if "enum" in rule else isinstance(value[name], bool)
        if not valid:
            raise BadReplyError("JSON outside the schema", f"{name} is {value[name]!r}")
