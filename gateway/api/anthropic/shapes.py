"""The shapes of this dialect's replies, for the OpenAPI document."""

from typing import Any, Literal

from typing_extensions import TypedDict

from splitserve.request import Trace


class TextContent(TypedDict):
    """Some text of the reply."""

    type: Literal["text"]
    text: str


class ThinkingContent(TypedDict):
    """A thought. Its signature is never checked."""

    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseContent(TypedDict):
    """A call that the model asks for."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class MessageUsage(TypedDict):
    """`input_tokens` leaves out those that came from a cache."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class MessageReply(TypedDict):
    """The assistant's message."""

    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[TextContent | ThinkingContent | ToolUseContent]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]
    stop_sequence: str | None
    usage: MessageUsage
    trace: Trace


class TokenCount(TypedDict):
    """The length of the prompt."""

    input_tokens: int
