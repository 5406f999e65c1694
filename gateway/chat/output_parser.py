"""Splits a reply, as it arrives, into reasoning, text and tool calls."""

import hashlib
from dataclasses import dataclass, field
from typing import Literal

import orjson

from splitserve.gateway.chat.scanner import WHITESPACE, Reading, Scanner
from splitserve.gateway.chat.tool_formats import HERMES, ToolFormat
from splitserve.reply import ToolCall

_ARGUMENT_KEYS = "arguments", "parameters"


@dataclass(frozen=True)
class ReplyShape:
    """What a reply may hold besides text. Its parser and its grammar both follow this."""

    thinking: Literal["no", "maybe", "begun"] = "no"
    tool_names: tuple[str, ...] = ()
    tool_format: ToolFormat = HERMES
    several_calls: bool = True
    calls_after_text: bool = True
    only_calls: bool = False  # Then any text is the start of a call that was cut off.


@dataclass
class Parsed:
    reasoning: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)


class OutputParser:
    def __init__(self, shape: ReplyShape, id_seed: bytes) -> None:
        self._shape, self._id_seed, self._scanner = shape, id_seed, Scanner()
        self._reading, self._new = self._reply(), Parsed()
        self.call_count = 0
        self.satisfied = False  # It has the one call that was allowed.
        self.cut_short = False  # The text ended inside a call.

    def feed(self, text: str, *, last: bool) -> None:
        self._scanner.text += text
        self._scanner.ended = last
        next(self._reading, None)

    def take(self) -> Parsed:
        """What has become certain since the last call."""
        new, self._new = self._new, Parsed()
        return new

    def _reply(self) -> Reading[None]:
        scanner, marker = self._scanner, self._shape.tool_format.marker
        yield from self._thought()
        if self._shape.tool_names and marker and self._shape.calls_after_text:
            while not self.satisfied and (yield from scanner.until(marker, self._text)):
                if not (yield from self._calls()):  # Only the marker: it is text after all.
                    end = scanner.text.index(marker, scanner.at) + len(marker)
                    self._text(scanner.text[scanner.at : end])
                    scanner.at = end
        elif self._shape.tool_names:
            yield from self._calls()
        if not self.satisfied:
            yield from scanner.rest(self._text)

    def _thought(self) -> Reading[None]:
        scanner = self._scanner
        if self._shape.thinking == "no":
            return
        if self._shape.thinking == "maybe":
            yield from scanner.skip(WHITESPACE)
            if not (yield from scanner.take("<think>")):
                scanner.at = 0
                return
            yield from scanner.skip("\n")
        if (yield from scanner.until("</think>", lambda text: self._new.reasoning.append(text))):
            scanner.at = scanner.text.index("</think>", scanner.at) + len("</think>")
            yield from scanner.skip("\n", most=2)

    def _calls(self) -> Reading[bool]:
        """Lenient about the punctuation between calls, in which models are careless."""
        scanner, before, marker = self._scanner, self.call_count, self._shape.tool_format.marker
        while not self.satisfied:
            start = scanner.at
            yield from scanner.skip(WHITESPACE)
            marked = yield from scanner.take(marker or "<|python_tag|>")
            yield from scanner.skip(WHITESPACE + "[")
            unmarked = marker and not marked and self.call_count == before
            if unmarked or not (yield from self._call()):
                scanner.at = start
                break
            self.satisfied = not self._shape.several_calls
            yield from scanner.skip(WHITESPACE + "],;")
            yield from scanner.take("</tool_call>")
            yield from scanner.skip(WHITESPACE)
        return self.call_count > before

    def _call(self) -> Reading[bool]:
        scanner = self._scanner
        if (yield from scanner.take("{")):
            return (yield from self._call_object())
        tags = "[ARGS]", "[CALL_ID]"
        names = {name + tag: name for name in self._shape.tool_names for tag in tags}
        if not (found := (yield from scanner.take(*names))):
            return False
        self._open(names[found])
        if found.endswith("[CALL_ID]"):
            yield from scanner.until("[ARGS]", lambda call_id: None)
        yield from scanner.skip(WHITESPACE)
        yield from scanner.take("[ARGS]")
        self.cut_short = not (yield from scanner.json_value(self._arguments))
        return True

    def _call_object(self) -> Reading[bool]:
        """Arguments stream, unless they come before the name or as a string."""
        scanner, opened, streamed, held = self._scanner, False, False, "{}"
        while key := (yield from self._key()):
            if key in _ARGUMENT_KEYS and opened and not streamed:
                streamed = (yield from scanner.peek()) == "{"
                if streamed:
                    self.cut_short = not (yield from scanner.json_value(self._arguments))
                    continue
            elif not opened and key not in (*_ARGUMENT_KEYS, "name", "type", "id"):
                return False
            value = yield from self._value()
            if key in _ARGUMENT_KEYS:
                held = _unquoted(value) or value
            elif key == "name" and not opened:
                if _unquoted(value) not in self._shape.tool_names:
                    return False
                self._open(_unquoted(value))
                opened = True
        closed = yield from scanner.take("}")
        if opened and not streamed:
            self.cut_short = not closed
            self._arguments(held if closed else "")
        return opened

    def _key(self) -> Reading[str]:
        scanner = self._scanner
        yield from scanner.skip(WHITESPACE + ",")
        if (yield from scanner.peek()) != '"':
            return ""
        key = yield from self._value()
        yield from scanner.skip(WHITESPACE + ":")
        return _unquoted(key)

    def _value(self) -> Reading[str]:
        pieces: list[str] = []
        yield from self._scanner.json_value(pieces.append)
        return "".join(pieces)

    def _text(self, text: str) -> None:
        if not self._shape.only_calls:
            self._new.text.append(text)

    def _open(self, name: str) -> None:
        call_id = hashlib.sha256(self._id_seed + b"%d" % self.call_count).hexdigest()[:24]
        self._new.calls.append(ToolCall(self.call_count, f"call_{call_id}", name, ""))
        self.call_count += 1

    def _arguments(self, text: str) -> None:
        self._new.calls.append(ToolCall(self.call_count - 1, "", "", text))


def _unquoted(value: str) -> str:
    """A JSON string's content, and "" for anything else."""
    try:
        return str(orjson.loads(value)) if value.startswith('"') else ""
    except orjson.JSONDecodeError:
        return ""
