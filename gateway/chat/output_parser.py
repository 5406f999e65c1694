"""Splits a reply, as it arrives, into reasoning, text and tool calls.

This is both the reasoning parser and the tool call parser. Its parsing methods are generators, for
the reason that `scanner` gives.
"""

import hashlib
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import orjson

from splitserve.gateway.chat.scanner import WHITESPACE, Parse, Scanner
from splitserve.gateway.chat.tool_formats import HERMES, ToolFormat
from splitserve.reply import ToolCall

# Whether a reply starts with reasoning. With "maybe" it does if the model writes <think>, and with
# "begun" the prompt has already opened that tag.
Thinking: TypeAlias = Literal["no", "maybe", "begun"]

_ARGUMENT_KEYS = "arguments", "parameters"
_CALL_KEYS = (*_ARGUMENT_KEYS, "name", "type", "id")


@dataclass(frozen=True, kw_only=True)
class ReplyShape:
    """What a reply may hold besides text. Its parser and its grammar both follow this."""

    thinking: Thinking = "no"
    tool_names: tuple[str, ...] = ()  # the tools that it may call
    tool_format: ToolFormat = HERMES
    several_calls: bool = True
    calls_after_text: bool = True  # If not, calls count only at the start of the answer.
    # The reply must be tool calls, so any text is a call that was cut off, and is dropped.
    only_calls: bool = False


@dataclass
class ParsedOutput:
    """The pieces of a reply that the parser has recognised."""

    reasoning: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)


class OutputParser:
    """A streaming parser for one choice. `feed` gives it text, and `take` collects the result."""

    def __init__(self, shape: ReplyShape, call_id_seed: bytes) -> None:
        self._shape = shape
        self._call_id_seed = call_id_seed
        self._marker = shape.tool_format.marker.encode()
        self._scanner = Scanner()
        self._tried_positions: set[int] = set()
        self._output = ParsedOutput()
        self._parsing = self._parse_reply()
        self.num_calls = 0
        self.at_call_limit = False  # Only one call was allowed, and it has been read.
        self.call_is_truncated = False  # The text ended inside a call.

    def feed(self, text: str, *, last: bool) -> None:
        """Add text, and parse as far as it allows. `last` says that no more will come."""
        self._scanner.append(text, last=last)
        next(self._parsing, None)

    def take(self) -> ParsedOutput:
        """Return what has been recognised since the last `take`."""
        output = self._output
        self._output = ParsedOutput()
        return output

    def _parse_reply(self) -> Parse[None]:
        yield from self._parse_reasoning()
        shape = self._shape
        if shape.tool_names and self._marker and shape.calls_after_text:
            yield from self._parse_text_and_calls()
        elif shape.tool_names:
            yield from self._parse_calls()
        if not self.at_call_limit:
            yield from self._scanner.read_rest(self._emit_text)

    def _parse_reasoning(self) -> Parse[None]:
        scanner = self._scanner
        if self._shape.thinking == "no":
            return
        if self._shape.thinking == "maybe":
            yield from scanner.skip(WHITESPACE)
            if not (yield from scanner.accept(b"<think>")):
                scanner.position = 0  # The whitespace belongs to the text.
                return
            yield from scanner.skip(b"\n")
        if (yield from scanner.read_until(b"</think>", self._emit_reasoning)):
            scanner.read_through(b"</think>", None)
            yield from scanner.skip(b"\n", max_count=2)

    def _parse_text_and_calls(self) -> Parse[None]:
        """Parse free text, in which a marker such as `<tool_call>` may begin calls anywhere."""
        scanner = self._scanner
        marker = self._marker
        while not self.at_call_limit:
            if not (yield from scanner.read_until(marker, self._emit_text)):
                return
            if not (yield from self._parse_calls()):  # No call follows, so the marker is text.
                scanner.read_through(marker, self._emit_text)

    def _parse_calls(self) -> Parse[bool]:
        """Parse consecutive tool calls, and return whether there were any.

        If there were none, nothing is consumed. Models are careless with the punctuation between
        calls, so the separators of every tool format are accepted.
        """
        scanner = self._scanner
        marker = self._marker
        num_calls_before = self.num_calls
        while not self.at_call_limit:
            start = scanner.position
            yield from scanner.skip(WHITESPACE)
            # Llama's format has no marker, but its models sometimes write this tag.
            is_marked = yield from scanner.accept(marker or b"<|python_tag|>")
            yield from scanner.skip(WHITESPACE + b"[")
            needs_marker = marker and self.num_calls == num_calls_before
            if (needs_marker and not is_marked) or not (yield from self._parse_call()):
                scanner.position = start
                break
            self.at_call_limit = not self._shape.several_calls
            yield from scanner.skip(WHITESPACE + b"],;")
            yield from scanner.accept(b"</tool_call>")
            yield from scanner.skip(WHITESPACE)
        return self.num_calls > num_calls_before

    def _parse_call(self) -> Parse[bool]:
        """Parse one call, and return whether there was one."""
        if (yield from self._scanner.accept(b"{")):
            return (yield from self._parse_json_call())
        return (yield from self._parse_tagged_call())

    def _parse_tagged_call(self) -> Parse[bool]:
        """Parse Mistral's `name[ARGS]{...}`, or `name[CALL_ID]id[ARGS]{...}`."""
        scanner = self._scanner
        names_by_opening = {
            name.encode() + tag: name
            for name in self._shape.tool_names
            for tag in (b"[ARGS]", b"[CALL_ID]")
        }
        opening = yield from scanner.accept(*names_by_opening)
        if not opening:
            return False
        self._begin_call(names_by_opening[opening])
        if opening.endswith(b"[CALL_ID]"):  # We give calls ids of our own.
            yield from scanner.read_until(b"[ARGS]", None)
        yield from scanner.skip(WHITESPACE)
        yield from scanner.accept(b"[ARGS]")
        yield from self._stream_arguments()
        return True

    def _parse_json_call(self) -> Parse[bool]:
        """Parse `{"name": ..., "arguments": ...}`, whose opening brace has been consumed.

        The arguments are streamed, unless they come before the name or are not an object. In those
        cases they are held until the call ends.
        """
        scanner = self._scanner
        has_name = False
        has_streamed = False
        held_arguments = None
        while (has_name or self._is_untried()) and (key := (yield from self._parse_key())):
            if not has_name and key not in _CALL_KEYS:
                return False  # This is some other JSON object.
            may_stream = key in _ARGUMENT_KEYS and has_name and not has_streamed
            if may_stream and (yield from scanner.peek()) == b"{":
                has_streamed = True
                yield from self._stream_arguments()
                continue
            value = yield from self._parse_value()
            if key in _ARGUMENT_KEYS:
                held_arguments = value
            elif key == "name" and not has_name:
                name = self._string_at(value)
                if name not in self._shape.tool_names:
                    return False
                self._begin_call(name)
                has_name = True
        is_closed = yield from scanner.accept(b"}")
        if has_name and not has_streamed:
            self.call_is_truncated = not is_closed
            self._emit_arguments(self._arguments_at(held_arguments) if is_closed else "")
        return has_name

    def _is_untried(self) -> bool:
        """Return whether this is the first time that a call's name is looked for from here on.

        The parser goes back only after it has found none, so a second search would fail too.
        """
        position = self._scanner.position
        is_untried = position not in self._tried_positions
        self._tried_positions.add(position)
        return is_untried

    def _parse_key(self) -> Parse[str]:
        """Consume an object's next key and its colon, and return the key, or "" if none comes."""
        scanner = self._scanner
        yield from scanner.skip(WHITESPACE + b",")
        if (yield from scanner.peek()) != b'"':
            return ""
        key = yield from self._parse_value()
        yield from scanner.skip(WHITESPACE + b":")
        return self._string_at(key)

    def _parse_value(self) -> Parse[slice]:
        """Consume one JSON value, and return where it is. Most are never needed as text."""
        start = self._scanner.position
        yield from self._scanner.read_json_value(None)
        return slice(start, self._scanner.position)

    def _string_at(self, value: slice) -> str:
        """Decode a JSON string. Return "" for any other value."""
        if not self._scanner.has_at(b'"', value.start):
            return ""
        try:
            return str(orjson.loads(self._scanner.text_at(value)))
        except orjson.JSONDecodeError:
            return ""

    def _arguments_at(self, value: slice | None) -> str:
        """Return the text of a call's arguments, which a model may omit or write as a string."""
        if value is None:
            return "{}"
        return self._string_at(value) or self._scanner.text_at(value)

    def _stream_arguments(self) -> Parse[None]:
        is_complete = yield from self._scanner.read_json_value(self._emit_arguments)
        self.call_is_truncated = not is_complete

    def _emit_reasoning(self, text: str) -> None:
        self._output.reasoning.append(text)

    def _emit_text(self, text: str) -> None:
        if not self._shape.only_calls:
            self._output.text.append(text)

    def _begin_call(self, name: str) -> None:
        digest = hashlib.sha256(self._call_id_seed + b"%d" % self.num_calls).hexdigest()
        call = ToolCall(index=self.num_calls, id=f"call_{digest[:24]}", name=name, arguments="")
        self._output.calls.append(call)
        self.num_calls += 1

    def _emit_arguments(self, text: str) -> None:
        piece = ToolCall(index=self.num_calls - 1, id="", name="", arguments=text)
        self._output.calls.append(piece)
